"""``install``, ``uninstall``, ``managed`` and ``report``: the shim, put between pyopencl and its OpenCL loader."""

from __future__ import annotations

import atexit
import contextlib
import functools
import os
import sys
import threading
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from clfreq import settings, spawn
from clfreq.errors import ControlError, say
from clfreq.taps import shim, startup

if TYPE_CHECKING:
    from clfreq.reports import Report

JOB = "_CLFREQ_JOB"
# A governor reads these once, so a change to any of them starts another job.
_OF_THE_JOB = tuple(f"CLFREQ_{name}" for name in ["NVML", "GPU", "REPORT", "CLANG", "CACHE_DIR", "STATE_DIR"])
_CACHED_BUILD = "create_built_program_from_source_cached"

_lock = threading.RLock()
_inherited_job = os.environ.get(JOB)
_jobs: dict[tuple[str | None, ...], str] = {}
_job: str | None = _inherited_job  # the latest
_installed: dict[str, str] | None = None


def _fail_open(error: ControlError) -> None:
    if settings.is_strict(os.environ.get("CLFREQ_STRICT", "")):
        raise error
    say(f"{error}; running on at stock clocks")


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


def _apply(values: dict[str, str] | None) -> None:
    global _installed, _job
    was_installed, _installed = _installed, values
    if values is None or values["CLFREQ_MODE"].strip().lower() == "off":
        return _detach() if was_installed else None
    try:
        controls = shim.controls()
    except ControlError as error:
        _installed = None
        return _fail_open(error)
    own = _jobs.setdefault(tuple(map(os.environ.get, _OF_THE_JOB)), f"clfreq-{os.getpid()}-{os.urandom(8).hex()}")
    _job = os.environ[JOB] = _inherited_job or own  # child processes join it
    script = os.environ.get("_CLFREQ_GOVERNOR") or spawn.governor_script()
    atexit.unregister(_end)
    atexit.register(_end)  # before the interpreter takes pyopencl's objects apart
    if not controls.configure(*map(os.fsencode, (_job, script, *values.values()))):
        _apply(None)
        raise ControlError("; ".join(report().to_dict()["notes"]) or "the governor cannot be reached")
    return startup.with_pyopencl(_attach)


def _end() -> None:
    shim.controls().end(True)


def _detach() -> None:
    startup.cancel()
    if not shim.controls.cache_info().currsize:
        return
    shim.controls().pause()
    if extension := sys.modules.get("pyopencl._cl"):
        shim.controls().attach(os.fsencode(extension.__file__ or ""), False)
    if original := getattr(getattr(sys.modules.get("pyopencl.cache"), _CACHED_BUILD, None), "__wrapped__", None):
        setattr(sys.modules["pyopencl.cache"], _CACHED_BUILD, original)
    if not _inherited_job:
        os.environ.pop(JOB, None)


def install(policy: str | None = None, max_slowdown: float | str | None = None, mode: str | None = None) -> None:
    """Govern this process's pyopencl launches from now on, whether or not pyopencl has been imported yet.

    What is not given comes from ``CLFREQ_POLICY``, ``CLFREQ_MAX_SLOWDOWN`` and ``CLFREQ_MODE``. Calling it again
    changes the settings. Raises ValueError for a wrong argument, and RuntimeError only under ``CLFREQ_STRICT=1``.
    """
    values = settings.resolve(policy, max_slowdown, mode)
    with _lock:
        _apply(values)


def uninstall() -> None:
    """Remove the hooks. The clocks are back when this returns."""
    with _lock:
        _apply(None)


@contextlib.contextmanager
def managed(
    policy: str | None = None, max_slowdown: float | str | None = None, mode: str | None = None
) -> Iterator[None]:
    """``install`` for one block, after which whatever held before holds again."""
    before = _installed
    install(policy, max_slowdown, mode)
    try:
        yield
    finally:
        with _lock:
            _apply(before)


def report() -> Report:
    """The job so far. It waits for pending analyses, prints as a table, and ``to_dict()`` gives the JSON."""
    from clfreq.reports import Report
    from clfreq.taps import hello

    if _job and shim.controls.cache_info().currsize:
        shim.controls().ask(b"sync")
    with contextlib.suppress(OSError):
        if _job and (reply := hello.ask(hello.connect(_job), hello.REPORT)):
            return Report(reply["report"])
    values = _installed or settings.resolve()
    return Report.empty(values["CLFREQ_POLICY"], "off")


def _renew_lock() -> None:
    global _lock
    _lock = threading.RLock()


os.register_at_fork(after_in_child=_renew_lock)
