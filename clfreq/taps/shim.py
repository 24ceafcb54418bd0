"""The shim's controls, from Python. shim/opencl/routes.c hands them out."""

from __future__ import annotations

import ctypes
import os
import sys
from ctypes import CFUNCTYPE, c_bool, c_char_p, c_int, c_size_t, c_void_p
from functools import cache

from clfreq.core.errors import ControlError
from clfreq.taps.routes import SHIM

_CONTROL = 0x7C1F


class Controls(ctypes.Structure):
    _fields_ = (
        ("configure", CFUNCTYPE(c_bool, c_char_p, c_char_p, c_char_p, c_char_p, c_char_p)),
        ("pause", CFUNCTYPE(None)),
        ("ask", CFUNCTYPE(c_bool, c_char_p)),
        ("end", CFUNCTYPE(None, c_bool)),
        ("attach", CFUNCTYPE(c_int, c_char_p, c_bool)),
        ("adopt", CFUNCTYPE(None, c_void_p, c_char_p, c_size_t, c_char_p)),
        ("mute", CFUNCTYPE(None)),
        # These are null in the shim of a release that knows no CUDA.
        ("attach_api", CFUNCTYPE(c_int, c_char_p)),
        ("arm", CFUNCTYPE(None, c_char_p, c_char_p)),
    )


def _loaded() -> ctypes.CDLL | None:
    try:
        return ctypes.CDLL(os.path.basename(SHIM), os.RTLD_NOLOAD)
    except OSError:
        return None


def is_loaded() -> bool:
    return _loaded() is not None


@cache
def controls() -> Controls:
    """Those of a copy that is loaded already, as under another installation's wrapper, or else of this one's."""
    try:
        library = _loaded() or ctypes.CDLL(SHIM)
    except OSError as error:
        raise ControlError(f"cannot load the shim ({error}): install clfreq again with pip") from None
    found = Controls()
    library.clGetLayerInfo(_CONTROL, c_size_t(ctypes.sizeof(found)), ctypes.byref(found), None)
    if not sys.__stderr__:
        found.mute()
    return found
