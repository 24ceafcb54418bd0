"""A site's rules: who may set which GPU's clocks, how far and how often, and where the metrics go."""

from __future__ import annotations

import grp
import json
import os
import re
import unicodedata
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from clfreq.core.errors import InputError
from clfreq.gpu import Gpu, is_named
from clfreq.gpu.matching import pci_address
from clfreq.system.files import MB, read_bytes

DEFAULT_PATH = Path("/etc/clfreq.conf")


@dataclass(frozen=True)
class SiteRules:
    group: int | None = None  # None allows every user
    gpus: frozenset[str] | None = None  # UUIDs and PCI addresses, in lower case; None allows all
    min_core_mhz: int = 0
    max_core_mhz: int = 100_000
    min_mem_mhz: int = 0
    requests_per_second: int = 500  # for each connection
    site_lock: tuple[int, int] | None = None
    metrics: Path | None = None

    def serves(self, gpu: Gpu) -> bool:
        return self.gpus is None or any(is_named(gpu, name) for name in self.gpus)


def _number(text: str) -> int:
    if not (match := re.fullmatch(r"(\d{1,6}) ?(mhz)?", text.strip().lower())):
        raise ValueError("is not a whole number")
    return int(match[1])


def _lock(text: str) -> tuple[int, int]:
    clocks = [_number(part) for part in re.split("[,;]", text)]
    if len(clocks) > 2 or not 0 < clocks[0] <= clocks[-1]:
        raise ValueError("is neither a clock, like 1200, nor a range, like 900,1200")
    return clocks[0], clocks[-1]


def _group(text: str) -> int:
    try:
        return int(text) if text.isdecimal() else grp.getgrnam(text).gr_gid
    except (KeyError, ValueError):
        raise ValueError("is not a group on this machine") from None


def _gpus(text: str) -> frozenset[str] | None:
    names = frozenset(re.findall(r"[^\s,;\"']+", text.lower()))
    if names == {"all"}:
        return None
    if not names or not all(re.fullmatch(r"gpu-[\w-]+", name) or pci_address(name) for name in names):
        raise ValueError("is neither `all` nor a list of UUIDs, which start with GPU-, and PCI addresses")
    return names


def _file(text: str) -> Path:
    if not text.startswith("/") or text.endswith("/") or not text.isprintable():
        raise ValueError("is not a file's whole path, like /var/lib/prometheus/node-exporter/clfreq.prom")
    return Path(text)


_PARSERS = {"group": _group, "gpus": _gpus, "site_lock": _lock, "metrics": _file} | dict.fromkeys(
    ("min_core_mhz", "max_core_mhz", "min_mem_mhz", "requests_per_second"), _number
)


def _parse(settings: dict[str, str], where: object) -> SiteRules:
    values: dict[str, Any] = {}
    for key, text in settings.items():
        if key not in _PARSERS:
            raise InputError(f"{where}: unknown setting {key!r}; the settings are {', '.join(_PARSERS)}")
        try:
            values[key] = _PARSERS[key](text.strip("\"'"))
        except ValueError as error:
            raise InputError(f"{where}: {key} = {text!r} {error}") from None
    site = SiteRules(**values)
    if site.min_core_mhz > site.max_core_mhz or not site.requests_per_second:
        raise InputError(f"{where}: these settings allow no request at all")
    return site


def _environment() -> dict[str, str]:
    return {"site_lock": lock} if (lock := os.environ.get("CLFREQ_SITE_LOCK", "").strip()) else {}


def from_environment() -> SiteRules:
    """For a keeper that a job started, which serves its own user alone."""
    return _parse({"requests_per_second": "100000", **_environment()}, "CLFREQ_SITE_LOCK")


def _lines(path: Path) -> list[str]:
    """The service has only the standard library, which tells UTF-8, 16 and 32 apart. Other bytes count as spaces."""
    data = read_bytes(path, MB)
    text = data.decode(json.detect_encoding(data), "replace").replace("\N{REPLACEMENT CHARACTER}", " ")
    return re.split("\r\n?|\n", text)


def read_site(path: Path | None = None) -> SiteRules:
    """Lines of ``key = value``; ``#`` starts a comment, and section headers are passed over.

    Without a path, the site's own file, which need not exist.
    """
    if path is None and not DEFAULT_PATH.exists():
        return _parse(_environment(), "CLFREQ_SITE_LOCK")
    path = path or DEFAULT_PATH
    settings: dict[str, str] = {}
    for number, line in enumerate(_lines(path), start=1):
        line = unicodedata.normalize("NFKC", line).partition("#")[0].strip()
        if not line or re.fullmatch(r";.*|\[[^]]*]", line):
            continue
        if not (match := re.fullmatch(r"([\w-]+)\s*[=:]\s*(.*)", line)):
            raise InputError(f"{path}, line {number}: expected `key = value`")
        if (key := match[1].lower().replace("-", "_")) in settings:
            raise InputError(f"{path}, line {number}: {key} is set twice")
        settings[key] = match[2]
    if (version := settings.pop("format", "1").strip("\"'")) != "1":
        raise InputError(f"{path} has format {version[:20]}, and this clfreq reads format 1")
    return _parse({**_environment(), **settings}, path)
