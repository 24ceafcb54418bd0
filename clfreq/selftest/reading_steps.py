"""The steps that only read the GPU. A step returns its detail, or raises Failed or NotRun."""

from __future__ import annotations

import time

from clfreq.gpu.base import SENSORS_AGREE
from clfreq.reports import words
from clfreq.selftest import target
from clfreq.selftest.kernels import BOUND_BY, SPIN
from clfreq.selftest.readings import watch
from clfreq.selftest.result import Failed, NotRun
from clfreq.selftest.session import LOOK_AGAIN_S, EnergyFrom, Session

BUSY_FROM = 0.25  # of the time; a desktop at rest takes less
STUCK_AFTER_S = 0.8  # a sound counter moves at least ten times a second
MOST_OVER_LIMIT = 1.5  # times the power limit, for a second or more


def gpu_found(session: Session) -> str:
    session.target = found = target.find(session.apis)
    table = found.gpu.table
    kind = " ".join(filter(None, (found.gpu.vendor, table.architecture)))
    limit = f", limit {table.power_limit_w:.0f} W" if table.power_limit_w else ""
    device = f"{target.API_NAMES[found.api]} device {found.device.name}"
    return f"{kind}, {table.pairs[0]} to {table.top} MHz{limit}; {device}, matched by {found.matched_by}"


def gpu_free(session: Session) -> str:
    def unseen_user() -> str | None:
        busy = session.gpu.load() or 0
        return f"something keeps it busy for {busy:.0%} of the time" if busy >= BUSY_FROM else None

    session.gpu.computing_pids()  # some back ends know who is busy only from the second look on
    time.sleep(LOOK_AGAIN_S)
    session.require_free(lambda: session.other_user() or unseen_user())
    return "no other process computes on it, and no job has a lease"


def kernels_run(session: Session) -> str:
    found = []
    for kernel, bound_by in BOUND_BY.items():
        with session.running(kernel) as load:
            first, last = load.lap(), load.finish()
        if last.counted != last.launches:
            raise Failed(f"{last.counted} of {last.launches} launches of the {bound_by} kernel ran ({session.driver})")
        found.append(f"{bound_by} {words.seconds((last.at_s - first.at_s) / (last.launches - first.launches))}")
    return f"{', '.join(found)} a launch; {session.driver}"


def stock_clocks(session: Session) -> str:
    with session.running(SPIN) as load:
        time.sleep(session.pace.warm_up_s)
        session.stock = stock = watch(session.gpu, load, session.pace.clock_s)
    if not stock.core_mhz:
        raise Failed("the busy GPU shows no core clock")
    memory = f", memory {stock.mem_mhz} MHz" if stock.mem_mhz else ""
    power = f"{stock.sampled_w:.0f} W" if stock.sampled_w else "no power shown"
    return f"under load: core {stock.core_mhz} MHz{memory}, {power}"


def energy_counter(session: Session) -> str:
    """It also settles what the saving is measured with, by the rules that a job follows."""
    capabilities = session.gpu.capabilities
    with session.running(SPIN) as load:
        time.sleep(session.pace.warm_up_s)
        seen = watch(session.gpu, load, session.pace.power_s)
    counted_w, sampled_w = seen.counted_w, seen.sampled_w if capabilities.has_power_sensor else None
    covers = f"; it covers {capabilities.power_covers}" if capabilities.power_covers else ""

    if counted_w is None or seen.counter_still_s is None or seen.counter_still_s > STUCK_AFTER_S:
        session.energy_from = EnergyFrom.POWER if sampled_w else EnergyFrom.NOWHERE
        instead = f"sampled power stands in{covers}" if sampled_w else "there is no power reading either"
        if seen.counter_still_s is None:
            raise NotRun(f"the GPU has none; {instead}")
        raise Failed(f"it stood still for {words.seconds(seen.counter_still_s)} under load; {instead}")

    if sampled_w is None:
        limit_w = capabilities.table.power_limit_w
        if counted_w <= 0 or (limit_w and counted_w > MOST_OVER_LIMIT * limit_w):
            raise Failed(f"it gives {counted_w:.0f} W, which this GPU cannot draw")
        detail = f"it moves, and gives {counted_w:.0f} W; there is no power sensor to check it against"
    else:
        detail = f"it gives {counted_w:.0f} W, and the power sensor {sampled_w:.0f} W"
        if abs(counted_w - sampled_w) > SENSORS_AGREE * sampled_w:
            raise Failed(f"{detail}: one of them is wrong, so the energy is unknown")
    session.energy_from = EnergyFrom.COUNTER
    return detail + covers
