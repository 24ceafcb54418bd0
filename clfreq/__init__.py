"""Saves GPU energy for unmodified OpenCL and CUDA programs.

    import clfreq
    clfreq.install(policy="energy")

The names in ``__all__`` are the public interface. Each is imported at its first use, so this import is quick.
"""

import sys as _sys

__version__ = "0.1.0"
__all__ = ["install", "managed", "predict", "report", "uninstall"]

TYPE_CHECKING = False
if TYPE_CHECKING:
    from clfreq.api import install, managed, report, uninstall
    from clfreq.prediction import predict
else:

    def __getattr__(name):
        if name not in __all__:
            raise AttributeError(f"module 'clfreq' has no attribute {name!r}")
        module = "clfreq.prediction" if name == "predict" else "clfreq.api"
        __import__(module)
        return getattr(_sys.modules[module], name)

    def __dir__():
        return sorted({*globals(), *__all__})
