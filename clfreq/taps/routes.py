"""The variables that bring the shim into any program, however it reaches OpenCL or CUDA."""

from __future__ import annotations

import contextlib
import os
import zlib

from clfreq.core.errors import ControlError
from clfreq.system import spawn
from clfreq.system.folders import own_tmp_dir

FOLDER = os.path.dirname(os.path.abspath(__file__))
SHIM, PROXY = (os.path.join(FOLDER, f"libclfreq-{name}.so") for name in ("shim", "proxy"))
LOADER = "libOpenCL.so.1"
_ASAN_OPTION = "verify_asan_link_order=0"  # see shim/core/sanitizer.c


def system_loader() -> str | None:
    """The file that ``dlopen("libOpenCL.so.1")`` finds. Loading a loader starts no driver."""
    import ctypes

    class LinkMap(ctypes.Structure):
        _fields_ = (("address", ctypes.c_void_p), ("name", ctypes.c_char_p))

    with contextlib.suppress(OSError):
        return os.fsdecode(LinkMap.from_address(ctypes.CDLL(LOADER)._handle).name)
    return None


def honours_layers(loader: str) -> bool:
    with open(loader, "rb") as file:
        return b"OPENCL_LAYERS" in file.read()


def _links(targets: dict[str, str]) -> str:
    """A folder of this user's own with these symbolic links. It stays, since a job may outlive its wrapper."""
    folder = os.path.join(own_tmp_dir("links", 0o755), f"{zlib.crc32(repr(targets).encode()):08x}")
    os.makedirs(folder, 0o755, exist_ok=True)
    for name, target in targets.items():
        with contextlib.suppress(FileExistsError):
            os.symlink(target, os.path.join(folder, name))
    return folder


def _joined(name: str, added: str, first: bool) -> str:
    others = [entry for entry in os.environ.get(name, "").split(":") if entry and entry != added]
    return ":".join([added, *others] if first else [*others, added])


def variables() -> dict[str, str]:
    """Preloading serves CUDA and programs that are linked to an OpenCL loader, and the layer those that dlopen one.

    Where the loader ignores layers, a proxy takes its name: see shim/opencl/proxy/empty.c.
    """
    if not os.path.exists(SHIM):
        raise ControlError(f"{SHIM} is missing: install clfreq again with pip")
    found, shim, loader = {"_CLFREQ_GOVERNOR": spawn.governor_script()}, SHIM, system_loader()
    try:
        if " " in shim or ":" in shim:  # LD_PRELOAD has no way to quote them
            shim = os.path.join(_links({os.path.basename(SHIM): SHIM}), os.path.basename(SHIM))
        if (
            loader
            and os.path.basename(os.path.realpath(loader)) != os.path.basename(PROXY)
            and not honours_layers(loader)
        ):
            aliases = {"libclfreq-loader.so": os.path.realpath(loader), os.path.basename(SHIM): SHIM}
            folder = _links({LOADER: PROXY, "libOpenCL.so": PROXY, **aliases})
            found["LD_LIBRARY_PATH"] = _joined("LD_LIBRARY_PATH", folder, first=True)
    except OSError as error:
        raise ControlError(f"cannot prepare the shim: {error.strerror}") from None
    found["ASAN_OPTIONS"] = _joined("ASAN_OPTIONS", _ASAN_OPTION, first=True)
    # Last, since a sanitizer's library insists on being first.
    return {**found, **{name: _joined(name, shim, first=False) for name in ("LD_PRELOAD", "OPENCL_LAYERS")}}
