"""The steps that lease clocks from the keeper themselves. A step returns its detail, or raises Failed or NotRun."""

from __future__ import annotations

import contextlib
import statistics
import time
from functools import partial
from itertools import cycle, islice

from clfreq.core.clocks import Clocks
from clfreq.gpu import readback
from clfreq.keeper.client import Grant, KeeperClient, is_in_journal, unrestored
from clfreq.reports import words
from clfreq.selftest.kernels import SPIN
from clfreq.selftest.load import Load
from clfreq.selftest.readings import Stretch, comes_true, watch
from clfreq.selftest.result import Failed, NotRun
from clfreq.selftest.session import Lease, Session

CORE_SHARES = (0.85, 0.7, 0.55)  # of the clock that is reached at stock, so that no power cap is in the way
CLEARLY_LOWER = 0.94  # a clock must be, for a driver's rounding not to hide it
LOWEST_MEMORY = 0.4  # of stock; lower memory clocks are for an idle GPU
BELOW_A_CAP = 0.1  # firmware keeps this far from a highest clock, as it sees fit
LEAST_SLOWING = 1 / 3  # of what the fall of the core clock should do to a compute-bound kernel
SWITCHES = 6


def keeper(session: Session) -> str:
    gpu, capabilities = session.gpu, session.gpu.capabilities
    if capabilities.why_unsettable:
        raise Failed(capabilities.why_unsettable + (f" (try: {capabilities.mend})" if capabilities.mend else ""))
    if session.target.is_under_mps:
        raise Failed("the GPU is shared through MPS, under which no clock is set")
    with contextlib.closing(KeeperClient()) as client:
        grant = client.open(gpu)
    bounds = f"{max(grant.low.core_mhz, min(gpu.table.pairs).core_mhz)} to {grant.high.core_mhz} MHz"
    who = f"{'the service' if client.is_service else 'a keeper of its own'} allows core clocks of {bounds}"

    stock_mhz = grant.high.core_mhz if capabilities.core_is_nominal else session.stock.core_mhz or 0
    listed = (Clocks(core_mhz, grant.high.mem_mhz) for core_mhz in gpu.table.cores.get(grant.high.mem_mhz, ()))
    lower = [clocks for clocks in listed if grant.allows(clocks) and clocks.core_mhz <= CLEARLY_LOWER * stock_mhz]
    if not lower:
        raise Failed(f"{who}, which leaves none clearly below stock's {stock_mhz} MHz")
    nearest = {min(lower, key=lambda clocks: abs(clocks.core_mhz - share * stock_mhz)) for share in CORE_SHARES}
    session.settings = sorted(nearest, reverse=True)
    return who


def _hold_core(session: Session, load: Load, lease: Lease, clocks: Clocks, before_mhz: int) -> tuple[Grant, Stretch]:
    """Where the table's clocks are nominal, the sensor need only show less than it did before."""
    gpu, capabilities = session.gpu, session.gpu.capabilities
    low_mhz = clocks.core_mhz * (1 - (BELOW_A_CAP if capabilities.sets_a_cap else readback.CORE_ROUNDING))
    high_mhz = clocks.core_mhz * (1 + readback.CORE_ROUNDING)
    if capabilities.core_is_nominal:
        low_mhz, high_mhz = 1, before_mhz * (1 - readback.CORE_ROUNDING)
    grant = lease(clocks)
    comes_true(lambda: low_mhz <= (gpu.sample().core_mhz or 0) <= high_mhz, session.pace.patience_s)
    seen = watch(gpu, load, session.pace.clock_s)
    lease(clocks)  # the keeper then says if someone else has had a hand in it
    if (seen.core_mhz or 0) > high_mhz:
        raise Failed(readback.ignored(gpu.name, "core", seen.core_mhz, clocks.core_mhz))
    if (seen.core_mhz or 0) < low_mhz:
        shown = f"runs at {seen.core_mhz}: a power cap or heat may hold it down" if seen.core_mhz else "is not shown"
        raise Failed(f"the core clock was set to {clocks.core_mhz} MHz, and {shown}")
    return grant, seen


def _slowing(session: Session, slowest: Stretch) -> str:
    """A sensor may only repeat what was set. The work's speed cannot."""
    if not session.target.runs_on_gpu:
        return "the kernels do not run on the simulated GPU, so their speed is not judged"
    assert session.stock.core_mhz and slowest.core_mhz
    due, found = session.stock.core_mhz / slowest.core_mhz - 1, slowest.launch_s / session.stock.launch_s - 1
    detail = f"at {slowest.core_mhz} MHz the compute-bound kernel's time is {words.percent(found, '+.0f')}"
    if found < LEAST_SLOWING * due:
        raise Failed(f"the clock is shown as set, but {detail}, where {words.percent(due, '+.0f')} is due")
    return detail


def _hold_memory(session: Session, lease: Lease, grant: Grant) -> str:
    gpu, stock_mhz = session.gpu, session.stock.mem_mhz or 0
    lower = [mhz for mhz in gpu.table.cores if LOWEST_MEMORY * stock_mhz <= mhz <= CLEARLY_LOWER * stock_mhz]
    clocks = gpu.table.nearest(session.settings[-1].core_mhz, max(lower)) if lower else None
    if not clocks or not grant.allows(clocks) or lease(clocks).clocks != clocks:
        return "no other memory clock to set"

    def has_arrived() -> bool:
        return abs((gpu.sample().mem_mhz or 0) / clocks.mem_mhz - 1) <= readback.MEMORY_ROUNDING

    if not comes_true(has_arrived, session.pace.patience_s):
        raise Failed(readback.ignored(gpu.name, "memory", gpu.sample().mem_mhz, clocks.mem_mhz))
    return f"memory set to {clocks.mem_mhz} MHz, read {gpu.sample().mem_mhz}"


def clock_reached(session: Session) -> str:
    seen = session.stock
    with session.running(SPIN) as load, session.leasing() as lease:
        for clocks in session.settings:
            grant, seen = _hold_core(session, load, lease, clocks, seen.core_mhz or 0)
            session.reached_mhz[clocks] = seen.core_mhz or 0
        slowing, memory = _slowing(session, seen), _hold_memory(session, lease, grant)
    asked = ", ".join(str(clocks.core_mhz) for clocks in session.settings)
    read = ", ".join(map(str, session.reached_mhz.values()))
    return f"core set to {asked} MHz, read {read}; {memory}; {slowing}"


def is_nearer(session: Session, wanted_mhz: int, other_mhz: int) -> bool:
    """Whether the core clock is nearer to the first."""
    core_mhz = session.gpu.sample().core_mhz
    return bool(core_mhz and abs(core_mhz - wanted_mhz) < abs(core_mhz - other_mhz))


def switch_time(session: Session) -> str:
    """Between the lowest setting and the highest, which is stock where there is only one."""
    reached_mhz: dict[Clocks | None, int] = {None: session.stock.core_mhz or 0}
    reached_mhz |= session.reached_mhz.items()
    low, high = session.settings[-1], session.settings[0] if len(session.settings) > 1 else None
    answered_s, shown_s = [], []
    with session.running(SPIN), session.leasing() as lease:
        for wanted, other in islice(cycle([(low, high), (high, low)]), 1 + SWITCHES):
            began_s = time.monotonic()
            lease(wanted)
            answered_s.append(time.monotonic() - began_s)
            has_arrived = partial(is_nearer, session, reached_mhz[wanted], reached_mhz[other])
            if not comes_true(has_arrived, session.pace.patience_s):
                raise Failed(f"a switch to {reached_mhz[wanted]} MHz had not shown after {session.pace.patience_s:g} s")
            shown_s.append(time.monotonic() - began_s)
    answered, shown = (statistics.median(times_s[1:]) for times_s in (answered_s, shown_s))  # the first is from stock
    detail = f"answered after {words.seconds(answered)}, and shown after {words.seconds(shown)} (median of {SWITCHES})"
    if shown - answered > readback.SETTLES_WITHIN_S or answered > readback.SETTLES_WITHIN_S:
        raise Failed(f"{detail}; the governor counts on {words.seconds(readback.SETTLES_WITHIN_S)} at most for each")
    return detail


def require_clean_journal(session: Session) -> None:
    gpu = session.gpu
    if comes_true(lambda: not is_in_journal(gpu), session.pace.patience_s):
        return
    with contextlib.closing(KeeperClient()) as client:
        outcome = client.reset(gpu)
    if outcome.clean:
        raise Failed("the clocks came back only when the keeper was asked again")
    raise Failed(unrestored(gpu, outcome.cause or "a lease is still held"))


def require_stock(session: Session) -> str:
    """Under load, after the lowest setting. Heat moves stock's own clock, so it need not be met exactly."""
    gpu, stock, low = session.gpu, session.stock, session.settings[-1]
    assert stock.core_mhz
    low_mhz = session.reached_mhz.get(low) or stock.core_mhz * CORE_SHARES[-1]
    halfway_mhz = (low_mhz + stock.core_mhz) / 2

    def is_back() -> bool:
        sample = gpu.sample()
        mem_mhz = gpu.capabilities.comparable(sample).mem_mhz  # one that is never set may move by itself
        is_memory_low = mem_mhz and stock.mem_mhz and mem_mhz <= CLEARLY_LOWER * stock.mem_mhz
        return (sample.core_mhz or 0) > halfway_mhz and not is_memory_low

    has_returned = comes_true(is_back, session.pace.patience_s)
    now = gpu.sample()
    shown = ("/".join(str(mhz) for mhz in (one.core_mhz, one.mem_mhz) if mhz) for one in (now, stock))
    detail = "under load it runs at {} MHz, and stock was {}".format(*shown)
    if not has_returned:
        raise Failed(f"the driver accepted the restore, but {detail}")
    return f"nothing is left to undo; {detail}"


def restored(session: Session) -> str:
    if not session.has_set_clocks:
        require_clean_journal(session)  # a setter that failed may have changed something
        raise NotRun("no clock was set")
    low = session.settings[-1]
    with session.running(SPIN):
        with session.leasing() as lease:
            lease(low)
            if low in session.reached_mhz:
                has_arrived = partial(is_nearer, session, session.reached_mhz[low], session.stock.core_mhz or 0)
                comes_true(has_arrived, session.pace.patience_s)
        require_clean_journal(session)
        return require_stock(session)
