"""Installing the service: a copy of the keeper that only root can change, its unit, and its configuration."""

from __future__ import annotations

import contextlib
import importlib.util
import os
import re
import shutil
import stat
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

from clfreq.core.errors import ControlError, InputError
from clfreq.gpu import open_gpus
from clfreq.keeper import metrics_file, site
from clfreq.keeper.state_folder import is_guarded
from clfreq.system.files import write_atomically

PACKAGE = Path(__file__).parent.parent
COPY = Path("usr/local/libexec/clfreq")
UNIT = Path("etc/systemd/system/clfreq.service")
WANTED = UNIT.parent / "multi-user.target.wants" / UNIT.name
RIGHTS = UNIT.with_suffix(".service.d") / "cards.conf"
METRICS = RIGHTS.with_name("metrics.conf")
OWN_METRICS = Path("/run/clfreq/metrics.prom")
CONFIG = site.DEFAULT_PATH.relative_to("/")
# All that runs as root. The cffi extension stays out: it is built for another Python, and a setter takes milliseconds.
_MODULES = (
    "__init__ core/__init__ core/clocks core/errors system/__init__ system/files system/folders system/ranks "
    "system/log system/slurm system/spawn cli/__init__ cli/reset cli/serve wire/__init__ wire/keeper gpu/* keeper/*"
)
_DATA = "data/gpus.json gpu/libclfreq-simulated-nvml.so"
_HIDDEN_BY_THE_UNIT = ("home", "root", "tmp")
_LAUNCHER = """\
#!{python} -ISB
import os, sys
sys.path.append(os.path.dirname(os.path.realpath(__file__)))
from clfreq import cli
cli.COMMANDS = dict(serve=cli.COMMANDS["serve"], reset=cli.COMMANDS["reset"])
sys.exit(cli.main())
"""
_METRICS = """\
# Written by `clfreq serve --install`. Run that again after changing `metrics` in /etc/clfreq.conf.
# The service may write only in its own folder. While it runs, the file that the site has named is a link to there.
[Service]
ExecStartPre=-+ln -sfT {own} {link}
ExecStart=
ExecStart=/{copy}/clfreq-keeper serve --metrics {own}
ExecStopPost=-+rm -f {link}
"""


def _is_roots(status: os.stat_result, may_be_sticky: bool = False) -> bool:
    return status.st_uid == 0 and (is_guarded(status) or (may_be_sticky and bool(status.st_mode & stat.S_ISVTX)))


def weak_link(path: Path) -> Path | None:
    """The first step on the way to ``path``, symbolic links followed, that someone but root could change."""
    for step in (*reversed(path.parents), path):
        if step.is_symlink():
            if step.lstat().st_uid != 0 or not step.exists():
                return step
            if weak := weak_link(step.parent / os.readlink(step)):
                return weak
        elif step.exists() and not _is_roots(step.stat(), may_be_sticky=step != path):
            return step
    return None


def _library_of(python: Path) -> Iterator[Path]:
    prefix = python.parent.parent
    yield from prefix.glob("lib*")
    yield from prefix.glob("lib*/libpython3*")
    for top in prefix.glob("lib*/python3*"):
        yield top
        for folder, folders, files in os.walk(top):
            folders[:] = [name for name in folders if name not in ("site-packages", "dist-packages", "test")]
            yield from (Path(folder, name) for name in folders + files)


def is_trusted(python: Path) -> bool:
    """Whether only root can change this interpreter and its standard library. Found out without running it."""
    library = (path for path in _library_of(python.resolve()) if path.exists())
    return not weak_link(python) and all(
        not weak_link(path) if path.is_symlink() else _is_roots(path.stat()) for path in library
    )


def _find_python() -> Path:
    system = [Path("/usr/bin/python3"), *sorted(Path("/usr/bin").glob("python3.[1-9][0-9]"))]
    for python in (*system, Path(sys.executable).resolve()):
        if python.exists() and python.resolve().parts[1] not in _HIDDEN_BY_THE_UNIT and is_trusted(python):
            probe = "import ctypes, json, sys; sys.exit(sys.version_info < (3, 10))"
            if not subprocess.run([python, "-ISB", "-c", probe], capture_output=True).returncode:
                return python
    raise ControlError("the service needs a Python 3.10 or later that only root can change: install the system's")


def _write(path: Path, data: bytes, mode: int = 0o644) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(path, data)
    path.chmod(mode)


def _copy_keeper(folder: Path, python: Path) -> None:
    for pattern in (*(f"{name}.py" for name in _MODULES.split()), *_DATA.split()):
        for source in set(PACKAGE.glob(pattern)) - {Path(__file__)}:
            _write(folder / "clfreq" / source.relative_to(PACKAGE), source.read_bytes())
    if not (binding := importlib.util.find_spec("pynvml")) or not binding.origin:
        raise ControlError("pynvml is missing: pip install nvidia-ml-py")
    _write(folder / "pynvml.py", Path(binding.origin).read_bytes())
    _write(folder / "clfreq-keeper", _LAUNCHER.format(python=python).encode(), 0o755)
    _write(folder / "epilog", (PACKAGE / "keeper/epilog.sh").read_bytes(), 0o755)
    # Compiling pynvml at each start would cost memory.
    subprocess.run([python, "-IS", "-m", "compileall", "-q", folder], capture_output=True)


def _grant_rights(root: Path, rules: site.SiteRules) -> None:
    """For those of this machine's GPUs that are to be served, and for which the unit as it is shipped does not do."""
    settings: list[str] = []
    with contextlib.suppress(ControlError):
        settings = sorted({line for gpu in open_gpus() if rules.serves(gpu) for line in gpu.service_rights()})
    of_unit = [line for line in settings if line.startswith(("Wants=", "After="))]
    lines = ["# Written by `clfreq serve --install`. Run that again after adding or moving a card.", "[Unit]", *of_unit]
    lines += ["[Service]", *(line for line in settings if line not in of_unit), ""]
    if settings:
        _write(root / RIGHTS, "\n".join(lines).encode())
    else:
        _remove_drop_in(root / RIGHTS)


def _remove_drop_in(path: Path) -> None:
    path.unlink(missing_ok=True)
    with contextlib.suppress(OSError):  # there may be others, the site's own too
        path.parent.rmdir()


def _check_metrics(path: Path) -> None:
    metrics_file.check(path)
    if path.parent != OWN_METRICS.parent and not os.path.isdir(path.parent):
        raise InputError(f"there is no folder {path.parent} for the metrics: name the one that node_exporter reads")


def _link_metrics(root: Path, path: Path | None) -> None:
    """The right to replace a file is the right to replace all in its folder, which has other programs' metrics."""
    if path and path.parent != OWN_METRICS.parent:
        quoted = '"' + re.sub(r'["\\]', r"\\\g<0>", str(path)).replace("%", "%%").replace("$", "$$") + '"'
        _write(root / METRICS, _METRICS.format(own=OWN_METRICS, link=quoted, copy=COPY).encode())
    else:
        _remove_drop_in(root / METRICS)


def _systemctl(root: Path, *arguments: str) -> bool:
    """False where this is not the running system, or systemd does not run it."""
    if root != Path("/") or not os.path.isdir("/run/systemd/system"):
        return False
    done = subprocess.run(["systemctl", *arguments], capture_output=True, text=True, env={"PATH": "/usr/bin:/bin"})
    if done.returncode:
        raise ControlError(f"systemctl {' '.join(arguments)} failed: {done.stderr}")
    return True


@contextlib.contextmanager
def _changing(root: Path) -> Iterator[None]:
    if os.geteuid() != 0:
        raise ControlError("only root can install or remove the service: use sudo")
    if not root.is_dir():
        raise InputError(f"{root} is not a folder")
    for path in (root, root / COPY, root / WANTED.parent, root / UNIT, root / RIGHTS, root / METRICS, root / CONFIG):
        existing = next(step for step in (path, *path.parents) if os.path.lexists(step))
        if weak := weak_link(existing):
            raise ControlError(f"a user other than root can change {weak}, so the service cannot be kept there")
    os.umask(0o022)
    try:
        yield
    except OSError as error:
        raise ControlError(f"cannot change {error.filename or root}: {error.strerror}") from None


def install(root: Path, config: Path | None) -> bool:
    """Also upgrades, and then keeps the site's configuration unless one is given. True if the service was started."""
    with _changing(root):
        has_rules = config or (root / CONFIG).exists()
        rules = site.read_site(config or root / CONFIG) if has_rules else site.SiteRules()
        if rules.metrics and root == Path("/"):  # an image may get its folders later
            _check_metrics(rules.metrics)
        draft = (root / COPY).with_suffix(".new")
        shutil.rmtree(draft, ignore_errors=True)
        _copy_keeper(draft, _find_python())
        if config or not (root / CONFIG).exists():
            _write(root / CONFIG, (config or PACKAGE / "keeper/clfreq.conf").read_bytes())
        _stop(root)
        shutil.rmtree(root / COPY, ignore_errors=True)
        draft.rename(root / COPY)
        _write(root / UNIT, (PACKAGE / "keeper" / UNIT.name).read_bytes())
        _grant_rights(root, rules)
        _link_metrics(root, rules.metrics)
        (root / WANTED).parent.mkdir(exist_ok=True)
        (root / WANTED).unlink(missing_ok=True)
        (root / WANTED).symlink_to("/" / UNIT)
        return _systemctl(root, "daemon-reload") and _systemctl(root, "start", UNIT.name)


def _stop(root: Path) -> None:
    """Which restores the clocks, with the code that set them."""
    if (root / UNIT).exists() and _systemctl(root, "daemon-reload"):
        _systemctl(root, "stop", UNIT.name)


def uninstall(root: Path) -> bool:
    """Leaves the site's configuration, unless it is as it was shipped. False if nothing was installed."""
    with _changing(root):
        was_installed = (root / UNIT).exists() or (root / COPY).exists()
        _stop(root)
        for path in (root / WANTED, root / UNIT):
            path.unlink(missing_ok=True)
        for path in (root / RIGHTS, root / METRICS):
            _remove_drop_in(path)
        with contextlib.suppress(FileNotFoundError):
            shutil.rmtree(root / COPY)
        with contextlib.suppress(FileNotFoundError):
            if (root / CONFIG).read_bytes() == (PACKAGE / "keeper/clfreq.conf").read_bytes():
                (root / CONFIG).unlink()
        _systemctl(root, "daemon-reload")
        return was_installed
