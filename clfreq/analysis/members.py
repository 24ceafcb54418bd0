"""The numbers inside a structure or a vector, named as in the source, from clang's dump of record layouts."""

from __future__ import annotations

import re
import struct
from collections.abc import Iterator
from typing import NamedTuple

_CODES = {"char": "b", "short": "h", "int": "i", "long": "q", "half": "e", "float": "f", "double": "d", "enum": "i"}
_RECORD = re.compile(r"^ +0 \| (\S.*)\n((?: +[\d:-]+ \|  .*\n)*) +\| \[sizeof=(\d+)", re.M)
_FIELD = re.compile(r"^ +(\d+) \|   (\S.*) (\w*|\(.*base\))$", re.M)  # those of nested records are indented further
_KEYWORDS = re.compile(r"\b(struct|union|class|const|volatile|signed|__private) ")
_ARRAY = re.compile(r"(.*?) ?\[(\d+)\]((?:\[\d+\])*)")
_VECTOR = re.compile(r"(.*) __attribute__\(\(ext_vector_type\((\d+)\)\)\)")


class Member(NamedTuple):
    name: str
    offset: int
    code: str  # its format for the struct module


def _code(type_name: str) -> str | None:
    words = type_name.split()
    if "*" in type_name:
        return None
    return _CODES.get(words[1], "i").upper() if words[0] == "unsigned" else _CODES.get(words[0])


class Layouts:
    def __init__(self, dump: str = "") -> None:
        records = _RECORD.findall(_KEYWORDS.sub("", dump))
        self._bytes = {name: int(size) for name, _, size in records}
        self._fields = {name: _FIELD.findall(fields) for name, fields, _ in records}

    def members(self, name: str, type_name: str, offset: int = 0) -> Iterator[Member]:
        """Of a variable with this name and type. There are none in a type that is not known."""
        type_name = _KEYWORDS.sub("", type_name)
        if array := _ARRAY.fullmatch(type_name):
            element = array[1] + array[3]
            for index in range(int(array[2])) if (size := self._size(element)) else ():
                yield from self.members(f"{name}[{index}]", element, offset + index * size)
        elif vector := _VECTOR.fullmatch(type_name):
            lanes = int(vector[2])
            for lane in range(lanes):
                suffix = "xyzw"[lane] if lanes <= 4 else f"s{lane:x}"
                yield from self.members(f"{name}.{suffix}", vector[1], offset + lane * self._size(vector[1]))
        elif type_name in self._fields:
            for place, field_type, field in self._fields[type_name]:
                inner = f"{name}.{field}" if field.isidentifier() else name  # an unnamed union, or a base class
                yield from self.members(inner, field_type, offset + int(place))
        elif code := _code(type_name):
            yield Member(name, offset, code)

    def _size(self, type_name: str) -> int:
        if array := _ARRAY.fullmatch(type_name):
            return int(array[2]) * self._size(array[1] + array[3])
        if vector := _VECTOR.fullmatch(type_name):
            return (4 if vector[2] == "3" else int(vector[2])) * self._size(vector[1])
        return self._bytes.get(type_name) or struct.calcsize(f"={_code(type_name) or ''}")
