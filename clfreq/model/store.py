"""Model files: a versioned ``.npz`` of plain arrays, read without pickle."""

import io
import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from clfreq.core.errors import InputError
from clfreq.system.files import MB, check_format, read_bytes, write_atomically

FORMAT = 1
MAX_BYTES = 64 * MB


def save(path: Path, kind: str, arrays: Mapping[str, Any]) -> None:
    buffer = io.BytesIO()
    np.savez_compressed(buffer, format=FORMAT, kind=kind, **arrays)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path, buffer.getvalue())
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}") from None


def load(path: Path) -> tuple[str, dict[str, NDArray[Any]]]:
    """The kind of model in the file, and its arrays."""
    data = read_bytes(path, MAX_BYTES)
    try:
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            if sum(entry.file_size for entry in archive.infolist()) > MAX_BYTES:
                raise ValueError(f"it unpacks to more than {MAX_BYTES // MB} MB")
        with np.load(io.BytesIO(data), allow_pickle=False) as stored:
            arrays = {name: np.asarray(stored[name]) for name in stored.files}
        version, kind = arrays.pop("format").item(), str(arrays.pop("kind"))
        if not all(np.isfinite(array).all() for array in arrays.values() if array.dtype.kind == "f"):
            raise ValueError("it holds numbers that are not finite")
    except (ValueError, KeyError, EOFError, MemoryError, NotImplementedError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(f"{path} is damaged or is not a clfreq model: {error}") from None
    check_format(version, FORMAT, path)
    return kind, arrays
