"""Reading files as people save them, and writing them atomically."""

import contextlib
import json
import logging
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, BinaryIO

from clfreq.core.errors import InputError

MB = 1 << 20


def read_bytes(path: Path, limit: int) -> bytes:
    try:
        with path.open("rb") as file:
            data = file.read(limit + 1)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    if len(data) > limit:
        raise InputError(f"{path} is larger than the limit of {limit // MB} MB")
    return data


def decode(data: bytes) -> str:
    """Text with Unix line ends, from UTF-8, UTF-16 or Windows-1252. Latin-1 takes any other bytes."""
    from bs4 import UnicodeDammit  # the service lacks it, and an application's process must not load it

    logging.getLogger("bs4.dammit").setLevel(logging.ERROR)  # it warns of an empty file
    text = UnicodeDammit(data, user_encodings=["utf-8", "windows-1252", "latin-1"]).unicode_markup or ""
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _parse_json(content: str | bytes, path: Path) -> dict[str, Any]:
    try:
        value = json.loads(content)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise InputError(f"{path} must hold a JSON object")
    return value


def read_json(path: Path, limit: int) -> dict[str, Any]:
    """Of a file that only clfreq writes."""
    return _parse_json(read_bytes(path, limit), path)


def read_edited_json(path: Path, limit: int) -> dict[str, Any]:
    """Of a file that a person may have saved."""
    return _parse_json(decode(read_bytes(path, limit)), path)


def check_format(found: object, newest: int, path: Path) -> None:
    """Refuse a stored file whose format version this release does not know."""
    if not isinstance(found, int) or found < 1:
        raise InputError(f"{path} has no format version: clfreq did not write it, or it is damaged")
    if found > newest:
        raise InputError(f"{path} has format {found}, and this clfreq reads up to {newest}: upgrade clfreq")


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """Readers see the old file or the new one, also where several hosts write at once."""
    draft = path.with_name(f".{path.name}.{os.urandom(6).hex()}")
    try:
        with draft.open("xb") as file:
            yield file
        draft.replace(path)
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()


def write_atomically(path: Path, data: bytes | Iterable[bytes]) -> None:
    is_special = path.exists() and not path.is_file()  # a device or a pipe must not be replaced
    with path.open("wb") if is_special else replacing(path) as file:
        file.writelines([data] if isinstance(data, bytes) else data)
