"""Refusing measured rows that no GPU could have given, which mostly are in another unit than their title says."""

from __future__ import annotations

from collections.abc import Sequence

from clfreq.core.clocks import ClockTable
from clfreq.gpu.catalog import MAX_POWER_W
from clfreq.model.evidence import Observation
from clfreq.system.tables import Row

MIN_POWER_W = 2.0  # below any GPU at work, and above any in kW
MAX_TIMES_THE_LIMIT = 2  # the rows may be from before a site lowered the power limit
MAX_TIME_SPREAD = 200  # of a workload's rows, beyond what their clocks explain; a wrong unit gives about 1000
# The unit that a power, or an energy and a time, is likely to be in, by the factor that would mend it.
_POWER_UNITS = {1e-3: "it in mW", 1e-6: "it in µW", 1e3: "it in kW"}
_ENERGY_UNITS = {
    1e-3: "the energy in µJ, or the time in s",
    1e-6: "the energy in nJ",
    1e3: "the energy in J, or the time in µs",
    1e6: "the energy in kJ, or the time in ns",
}


def check_power(row: Row, power_w: float, table: ClockTable, is_from_energy: bool) -> None:
    most_w = MAX_TIMES_THE_LIMIT * table.power_limit_w if table.power_limit_w else MAX_POWER_W
    if MIN_POWER_W <= power_w <= most_w:
        return
    source, units = ("energy_mj / time_ms", _ENERGY_UNITS) if is_from_energy else ("power_w", _POWER_UNITS)
    limit = f" with its limit of {table.power_limit_w:g} W" if table.power_limit_w else ""
    cause = f"{source} is {power_w:,g} W, which a {table.name}{limit} cannot draw"
    for factor, unit in units.items():
        if MIN_POWER_W <= power_w * factor <= most_w:
            raise row.error(f"{cause}: is {unit}? A title may name its unit, as in 'power [mW]'")
    raise row.error(cause)


def check_times(rows: Sequence[tuple[Row, Observation]]) -> None:
    """Of one workload."""
    timed = [(seen.time_ms, row, seen.clocks) for row, seen in rows if seen.time_ms]
    if not timed:
        return
    short_ms, short_row, short_clocks = min(timed, key=lambda one: one[0])
    long_ms, long_row, long_clocks = max(timed, key=lambda one: one[0])
    explained = max(1, short_clocks.core_mhz / long_clocks.core_mhz, short_clocks.mem_mhz / long_clocks.mem_mhz)
    if long_ms > MAX_TIME_SPREAD * explained * short_ms:
        raise long_row.error(
            f"time_ms is {long_ms:g}, and {short_ms:g} in line {short_row.line}, which the clocks cannot explain: "
            "is one in s or µs, or of another launch?"
        )
