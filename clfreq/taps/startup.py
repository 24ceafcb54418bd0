"""Gets ready for pyopencl and for CUDA. clfreq.pth loads this while Python starts, so it is tiny."""

from __future__ import annotations

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from importlib.machinery import ModuleSpec
    from types import ModuleType

FAMILY = f"{os.getpid()}-{os.urandom(8).hex()}"  # forked children inherit it, and so share a job
armed_in: str | None = None  # the folder that the process began in, if the environment has it governed


class _Finder:
    def __init__(self, action: Callable[[], None]) -> None:
        self.action = action

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name != "pyopencl":
            return None
        others = (finder for finder in sys.meta_path if finder is not self and hasattr(finder, "find_spec"))
        spec = next(filter(None, (finder.find_spec(name, None) for finder in others)), None)
        if spec and spec.loader and not isinstance(spec.loader, type):
            load = spec.loader.exec_module

            def load_then_act(module: ModuleType) -> None:
                load(module)
                if module.__name__ == name and self in sys.meta_path:
                    cancel()
                    self.action()

            spec.loader.exec_module = load_then_act  # type: ignore[method-assign]
        return spec


def cancel() -> None:
    sys.meta_path[:] = [finder for finder in sys.meta_path if not isinstance(finder, _Finder)]


def with_pyopencl(action: Callable[[], None]) -> None:
    """Now, if it has been imported. Replaces any earlier action."""
    cancel()
    if sys.modules.get("pyopencl"):
        action()
    else:
        sys.meta_path.insert(0, _Finder(action))


def _has_cuda_driver() -> bool:
    try:
        import _ctypes  # a tenth of the time that ctypes takes

        _ctypes.dlopen("libcuda.so.1", os.RTLD_NOW)
    except (ImportError, OSError):
        return False
    return True


def arm(install: Callable[[], None]) -> None:
    """For a Python that the environment asks to govern. A program that uses neither API is left alone."""
    global armed_in
    try:
        armed_in = os.getcwd()
    except OSError:
        armed_in = "/"
    with_pyopencl(install)
    if "_CLFREQ_GOVERNOR" not in os.environ and _has_cuda_driver():  # with that variable, the shim is preloaded
        from clfreq.taps import cuda

        cuda.arm(FAMILY, armed_in)
