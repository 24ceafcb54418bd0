"""``install``, ``uninstall``, ``managed`` and ``report``: the shim, put between a program and OpenCL or CUDA."""

from __future__ import annotations

import atexit
import contextlib
import functools
import os
import sys
import threading
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from clfreq.core import settings
from clfreq.core.errors import ControlError, InputError, say
from clfreq.system import spawn
from clfreq.taps import cuda, jobs, shim, startup

if TYPE_CHECKING:
    from clfreq.reports import Report
    from clfreq.reports.words import Entry

Values = dict[str, str]  # of the policy, the slowdown and the mode
_CACHED_BUILD = "create_built_program_from_source_cached"

_lock = threading.RLock()
_parents_job = os.environ.get(jobs.VARIABLE)
_job = jobs.of_family(startup.FAMILY, os.environ) if startup.armed_in else _parents_job  # the latest
_is_asked_for = os.environ.get("CLFREQ_POLICY") or os.environ.get("CLFREQ_MODE", "").strip().lower() == "observe"
_is_governed_from_outside = startup.armed_in or (_is_asked_for and "_CLFREQ_GOVERNOR" in os.environ)
# What install() set, then what each open managed() block did. The last one holds, and None is off.
_layers: dict[object, Values | None] = {"base": settings.resolve() if _is_governed_from_outside else None}
_said: set[str] = set()


def _is_strict() -> bool:
    return settings.is_strict(os.environ.get("CLFREQ_STRICT", ""))


def _say_once(line: str) -> None:
    if line not in _said:
        _said.add(line)
        say(line)


def _fail_open(error: Exception) -> None:
    if _is_strict():
        raise ControlError(str(error))
    _say_once(f"{error}; running on at stock clocks")


def _attach() -> None:
    extension = sys.modules.get("pyopencl._cl")
    if not extension or not shim.controls().attach(os.fsencode(extension.__file__ or ""), True):
        return _fail_open(ControlError("cannot intercept this build of pyopencl"))
    import pyopencl.cache

    original = getattr(pyopencl.cache, _CACHED_BUILD, None)
    if original and not hasattr(original, "__wrapped__"):
        setattr(pyopencl.cache, _CACHED_BUILD, _with_source(original))
    return None


def _with_source(cached_build: Any) -> Any:
    """pyopencl's own cache hands the driver a binary, so the shim would never see the source."""

    @functools.wraps(cached_build)
    def build(context: Any, source: str | bytes, options: bytes, *more: Any, **named: Any) -> Any:
        program, was_cached = cached_build(context, source, options, *more, **named)
        if was_cached:
            raw = source.encode() if isinstance(source, str) else source
            shim.controls().adopt(program.int_ptr, raw, len(raw), options)
        return program, was_cached

    return build


def _apply() -> None:
    global _job
    values = _layers[next(reversed(_layers))]
    try:
        others = (os.environ.get(name, "") for name in settings.VARIABLES[3:])
        if not values or values["CLFREQ_MODE"].strip().lower() == "off":
            return _detach()
        settings.parse(*values.values(), *others)
        controls = shim.controls()
    except (InputError, ControlError) as error:
        _detach()
        return _fail_open(error)
    if obstacle := cuda.attach():
        if _is_strict() and not sys.modules.get("pyopencl"):  # with it, there is still something to govern
            _layers[next(reversed(_layers))] = None
            _detach()
            raise ControlError(obstacle)
        _say_once(obstacle)
    _job = os.environ[jobs.VARIABLE] = jobs.of_family(startup.FAMILY, os.environ)
    script = os.environ.get("_CLFREQ_GOVERNOR") or spawn.governor_script(startup.armed_in)
    atexit.unregister(_end)
    atexit.register(_end)  # before the interpreter takes pyopencl's objects apart
    if not controls.configure(*map(os.fsencode, (_job, script, *values.values()))):
        _detach()
        raise ControlError("; ".join(report().to_dict()["notes"]) or "the governor cannot be reached")
    return startup.with_pyopencl(_attach)


def _set(values: Values | None) -> None:
    with _lock:
        _layers[next(reversed(_layers))] = values
        _apply()


def _end() -> None:
    with contextlib.suppress(KeyboardInterrupt):  # it has ended the wait, and the program is over
        shim.controls().end(True)


def _detach() -> None:
    startup.cancel()
    if not shim.is_loaded():
        return
    shim.controls().pause()
    if extension := sys.modules.get("pyopencl._cl"):
        shim.controls().attach(os.fsencode(extension.__file__ or ""), False)
    if original := getattr(getattr(sys.modules.get("pyopencl.cache"), _CACHED_BUILD, None), "__wrapped__", None):
        setattr(sys.modules["pyopencl.cache"], _CACHED_BUILD, original)
    if not _parents_job:
        os.environ.pop(jobs.VARIABLE, None)


def install(policy: str | None = None, max_slowdown: float | str | None = None, mode: str | None = None) -> None:
    """Govern this process's pyopencl and CUDA launches from now on.

    It may come before or after any import, but must come before the first use of CUDA.
    What is not given comes from ``CLFREQ_POLICY``, ``CLFREQ_MAX_SLOWDOWN`` and ``CLFREQ_MODE``. Calling it again
    changes the settings. Raises ValueError for a wrong argument, and RuntimeError only under ``CLFREQ_STRICT=1``.
    """
    _set(settings.resolve(policy, max_slowdown, mode))


def uninstall() -> None:
    """Remove the hooks. The clocks are back when this returns."""
    _set(None)


def _ask(request: bytes) -> Entry | None:
    """None where no governor runs, or it has fallen silent."""
    from clfreq.wire import hello  # with json and socket, which install() does without

    is_silent = shim.is_loaded() and shim.controls().ask(b"sync")
    with contextlib.suppress(OSError):
        if _job and not is_silent and (reply := hello.ask(hello.connect(_job), request)):
            return reply.report
    return None


def _mark() -> Entry | None:
    from clfreq.wire import hello

    return _ask(hello.MARK)


class Block:
    """What ``managed`` gives. It prints, and shows in a notebook, as its report does."""

    def __init__(self, policy: str) -> None:
        self._policy, self._before = policy, _mark()
        self._after: Entry | None = None
        self._is_open = True

    def _close(self) -> None:
        self._after, self._is_open = _mark(), False

    def report(self) -> Report:
        """The job from the start of the block to its end, or up to now while it is open."""
        from clfreq.reports import Report, block
        from clfreq.wire import hello

        if (self._is_open or self._after) and (job := _ask(hello.MARKED_REPORT)):
            return Report(block.between(job, self._before or block.NO_MARK, self._after or job["mark"]))
        return Report.empty(self._policy, "off")

    def __repr__(self) -> str:
        return str(self.report())

    def _repr_html_(self) -> str:
        return self.report()._repr_html_()


@contextlib.contextmanager
def managed(
    policy: str | None = None, max_slowdown: float | str | None = None, mode: str | None = None
) -> Iterator[Block]:
    """``install`` for one block, after which whatever held before holds again. The block has its own ``report()``."""
    values = settings.resolve(policy, max_slowdown, mode)
    block = Block(values["CLFREQ_POLICY"])
    try:
        with _lock:
            _layers[block] = values
            _apply()
        yield block
    finally:
        try:
            block._close()
        finally:
            with _lock:  # blocks in different threads need not end in order
                del _layers[block]
                _apply()


def report() -> Report:
    """The job so far. It waits for pending analyses, prints as a table, and ``to_dict()`` gives the JSON."""
    from clfreq.reports import Report
    from clfreq.wire import hello

    if job := _ask(hello.REPORT):
        return Report(job)
    values = _layers[next(reversed(_layers))] or settings.resolve()
    return Report.empty(values["CLFREQ_POLICY"], "off")


def _renew_lock() -> None:
    global _lock
    _lock = threading.RLock()


os.register_at_fork(after_in_child=_renew_lock)
