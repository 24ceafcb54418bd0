"""Reads a report and checks every key that clfreq will use. Keys that it does not know are passed over."""

import re
from pathlib import Path
from typing import Annotated, Any, TypedDict

import msgspec
from msgspec import Meta, Raw

from clfreq.core.errors import InputError
from clfreq.reports import FORMAT
from clfreq.reports.words import Entry
from clfreq.system.files import MB, check_format, decode, read_bytes, read_edited_json

MAX_BYTES = 256 * MB
Number = Annotated[float, Meta(ge=-1e18, le=1e18)]
Amount = Annotated[float, Meta(ge=0, le=1e18)]
Count = Annotated[int, Meta(ge=0, le=10**18)]
Moment = Annotated[float, Meta(ge=0, le=1e11)]  # in Unix time, and within what a calendar can show
Interval = Annotated[list[Number], Meta(min_length=2, max_length=2)]
_PLOTTED: dict[str, msgspec.json.Decoder[Any]] = {
    "timeline": msgspec.json.Decoder(list[tuple[Amount, Count | None, Count | None, Amount | None, str | None]] | None),
    "curve": msgspec.json.Decoder(list[tuple[Count, Count, Amount, Amount, Count]] | None),
}
# JSON's escapes. The group is half a surrogate pair, which is how Python writes a byte that is not UTF-8.
_ESCAPE = re.compile(r"\\ud[89ab]..\\ud[c-f]..|\\u(d[89a-f]..)|\\.", re.IGNORECASE)


class Clocks(TypedDict):
    core_mhz: Count
    mem_mhz: Count


class Predicted(TypedDict, total=False):
    speedup: Amount
    energy: Amount
    basis: str


class Measured(TypedDict, total=False):
    time_ms: Amount
    timed_launches: Count
    core_mhz: Count
    speedup: Amount
    power_w: Amount
    energy: Amount


class Saving(TypedDict):
    share: Number
    interval: Interval
    basis: str


class Forecast(TypedDict):
    saving: Number
    interval: Interval
    slowdown: Number


class Decision(TypedDict, total=False):
    gpu: str | None
    choice: Clocks | None
    stock: Clocks | None
    reason: str
    predicted: Predicted | None
    measured: Measured | None
    saving: Saving | None
    curve: Raw


class _KernelExtras(Decision, total=False):
    symbol: str | None
    api: str
    time_share: Amount
    program: str
    analysed: bool
    features: dict[str, Amount] | None
    guessed_bounds: dict[str, Amount]
    error: str | None
    phase: Count | None


class Kernel(_KernelExtras):
    name: str
    launches: Count


class Phase(Decision):
    name: str
    time_s: Amount


class _Figures(TypedDict, total=False):
    rank_index: Count
    why_not: str | None
    restored: bool
    began_unix_s: Moment
    time_s: Amount
    counter_j: Interval | None
    energy_from: str | None
    switches: Count
    saved_j: Number
    saved_interval_j: Interval
    slowdown: Number
    savings_basis: str
    saving: Saving
    forecast: dict[str, Forecast]


class _WindowExtras(_Figures, total=False):
    controlled: bool


class Window(_WindowExtras):
    energy_j: Amount | None


class _GpuExtras(_Figures, total=False):
    vendor: str
    matched_by: str
    stock: Clocks
    switch_ms: Amount | None
    timeline: Raw
    windows: list[Window]


class Gpu(_GpuExtras):
    uuid: str
    name: str
    simulated: bool
    controlled: bool
    energy_j: Amount | None


class _RankExtras(TypedDict, total=False):
    command: list[str]
    user: str
    policy: str
    max_slowdown: Amount | None
    mode: str


class Rank(_RankExtras):
    rank: Count
    host: str
    pid: Count
    job: str


class _JobExtras(TypedDict, total=False):
    clfreq: str
    command: list[str]
    user: str
    max_slowdown: Amount | None
    switch: str
    ranks: list[Rank]
    phases: list[Phase]
    notes: list[str]


class Job(_JobExtras):
    format: Annotated[int, Meta(ge=1, le=FORMAT)]
    policy: str
    mode: str
    switches: Count
    gpus: list[Gpu]
    kernels: list[Kernel]


_JOB = msgspec.json.Decoder(Job)


def _spell_out(escape: re.Match[str]) -> str:
    """Half a pair becomes the text ``\\xff``, since no encoding can hold it."""
    return rf"\\x{escape[1][2:]}" if escape[1] else escape[0]


def _parse(data: bytes) -> Any:
    try:
        return _JOB.decode(data)
    except ValueError:  # an editor may have saved it in another encoding
        return _JOB.decode(_ESCAPE.sub(_spell_out, decode(data)))


def windows(gpu: Entry) -> list[Entry]:
    """One for each rank that has used the GPU."""
    return gpu.get("windows") or [gpu]


def skim(path: Path) -> Entry:
    """Timelines and curves, which are most of a report and which a merge mostly drops, are left for ``unpack``."""
    data = read_bytes(path, MAX_BYTES)
    try:
        report: Entry = _parse(data)
    except (ValueError, RecursionError) as error:
        if data.lstrip()[:1] == b"<":
            raise InputError(f"{path} is a page: give the JSON report, which --report F.json writes") from None
        check_format(read_edited_json(path, MAX_BYTES).get("format"), FORMAT, path)
        raise InputError(f"{path} is damaged, or is not a report: {error}") from None
    if {kernel.get("phase") for kernel in report["kernels"]} - {None, *range(len(report.get("phases", ())))}:
        raise InputError(f"{path} is damaged: a kernel names a phase that is not there")
    named = {window.get("rank_index") for gpu in report["gpus"] for window in windows(gpu)}
    if named - {None, *range(len(report.get("ranks", ())))}:
        raise InputError(f"{path} is damaged: a GPU names a rank that is not there")
    return report


def detach(entry: Entry) -> Entry:
    """A skimmed timeline or curve keeps its whole file in memory. Those of this copy do not."""
    return entry | {key: entry[key].copy() for key in _PLOTTED if key in entry}


def without_plots(entry: Entry) -> Entry:
    return entry | {key: nothing for key, nothing in (("timeline", []), ("curve", None)) if key in entry}


def unpack(entry: Entry, path: Path) -> Entry:
    """A GPU with its timeline, or a kernel or phase with its curve."""
    try:
        return entry | {key: rows.decode(entry[key]) for key, rows in _PLOTTED.items() if key in entry}
    except ValueError as error:
        raise InputError(f"{path} has a damaged timeline or curve: {error}") from None


def read(path: Path) -> Entry:
    report = skim(path)
    lists = (key for key in ("gpus", "kernels", "phases") if key in report)
    return report | {key: [unpack(entry, path) for entry in report[key]] for key in lists}
