"""Libraries that only some commands need."""

import importlib
from typing import Any

from clfreq.core.errors import InputError

_PACKAGES = {
    "sklearn": ("scikit-learn", "train"),
    "imblearn": ("imbalanced-learn", "train"),
    "matplotlib": ("matplotlib", "plot"),
}


class MissingExtra(InputError):
    """The message names what to install."""


def need(module: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError:
        package, extra = _PACKAGES[module.partition(".")[0]]
        raise MissingExtra(f"this needs {package}: pip install 'clfreq[{extra}]'") from None
