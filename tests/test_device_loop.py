"""No sequence of events makes a device loop raise, wish for what it may not have, or grow without bound."""

import math
from random import Random

import msgspec
import pytest

from clfreq.core.clocks import Clocks, ClockTable
from clfreq.core.features import FEATURES, shares
from clfreq.core.policy import POLICIES, Policy
from clfreq.core.settings import Settings
from clfreq.governor.control import Options
from clfreq.governor.control.decision import NO_LEASE
from clfreq.governor.control.lookahead import Lookahead
from clfreq.governor.device_loop import DeviceLoop, Setup
from clfreq.governor.measure import events, meter, phases
from clfreq.governor.measure.clock_space import STOCK
from clfreq.governor.measure.profile import Profile
from clfreq.model import default, paper
from clfreq.model.evidence import Evidence, Work

pytestmark = pytest.mark.filterwarnings("error")
TABLES = (
    ClockTable.of("Two memories", "ampere", {800: range(300, 1201, 150), 5000: range(300, 1801, 150)}),
    ClockTable.of("One pair", "hopper", {1000: [1000]}),
)
NO_FLOOR = Clocks(0, 0)


class Storm:
    """A GPU, a keeper and a process, each of which now and then does something odd."""

    def __init__(self, random, table, model, wildness):
        self.random, self.table, self.wildness = random, table, wildness
        self.now_s, self.energy_j, self.watts = random.choice([0, 1e6]), 0.0, random.choice([0, 200, 200, 1e-6])
        self.setting, self.high, self.reads_clocks = STOCK, table.top, random.random() < 0.8
        self.asked = []
        options = Options(random.choice(list(Lookahead)))
        self.loop = DeviceLoop(Setup(table, table.stock, NO_FLOOR, table.top, True, options), model, self)
        self.grant(STOCK)

    def odd(self):
        return self.random.random() < self.wildness

    def sample(self, now_s, workload):
        reached = self.table.stock if self.setting == STOCK else self.setting
        return (Clocks(self.random.randint(1, 3000), 877) if self.odd() else reached) if self.reads_clocks else None

    def count(self):
        self.loop.post(events.Counted(self.now_s, self.energy_j, self.random.choice([None, 0.5, self.random.random()])))

    def ask(self, wish):
        assert wish is NO_LEASE or wish == STOCK or wish in self.table.pairs
        self.asked.append(wish)
        self.grant(STOCK if wish is NO_LEASE else wish)

    def grant(self, setting):
        self.setting = self.random.choice(self.table.pairs) if self.odd() and self.odd() else setting
        is_shared = self.odd() and self.odd()
        self.loop.post(events.Granted(self.now_s, self.now_s, self.setting, NO_FLOOR, self.high, is_shared))

    def wait(self, seconds):
        for _ in range(ticks := min(1 + int(seconds / 0.02), 8)):
            self.now_s += seconds / ticks
            used_j = self.watts * seconds / ticks * self.random.lognormvariate(0, self.wildness)
            self.energy_j = 0 if self.odd() and self.odd() else self.energy_j + used_j
            self.loop.turn(self.now_s)
            assert self.loop.due_s > self.now_s or self.loop.due_s == -math.inf

    def configure(self):
        random = self.random
        policy = Policy(random.choice(POLICIES), random.choice([None, None, 0, 0.03, 2]))
        settings = Settings(policy, clocks=random.choice([None] * 7 + [(900, None)]), host_w=random.choice([0, 0, 300]))
        settings = settings._replace(mode=random.choice(["control"] * 5 + ["observe"]))
        self.loop.post(events.Configured(settings._replace(limit_on=random.choice(["wall", "gpu"])), self.odd()))

    def declare(self, stored):
        """Returns the usual time of each slot."""
        random, slots = self.random, []
        for key in map(str, range(random.choice([1, 2, 6]))):
            work = random.choice([None, Work(), Work(dram_bytes=1e9, fp32_ops=1e8, items=1e6)])
            evidence = random.choice([Evidence(), Evidence(shares({random.choice(FEATURES): 1}), work=work)])
            for size in (1, 1.3):
                self.loop.post(events.Declared(0, len(slots), key, key, size, evidence, stored.get(key)))
                slots.append(10 ** random.uniform(-4, 0.3))
        return slots

    def launch(self, slots):
        random, odd = self.random, self.odd
        slot, queue = random.randrange(len(slots)), random.randrange(3) * odd()
        start_s = self.now_s - odd() * random.random()
        if not odd():
            self.loop.post(events.Began(0, slot, queue, start_s))
        self.wait(0 if odd() else slots[slot] * random.lognormvariate(0, 3 * self.wildness))
        bag = tuple((other, random.randint(1, 50)) for other in random.sample(range(len(slots)), 2)) * odd()
        end_s = max(self.now_s - odd() * random.random(), start_s)
        self.loop.post(events.Finished(0, slot, queue, start_s - odd(), start_s, end_s, bag, odd(), ok=not odd()))

    def blow(self, stored):
        """Returns the profiles that it learned, as they come back from a file."""
        self.configure()
        slots = self.declare(stored)
        for _ in range(100):
            if self.odd() and self.odd():
                self.configure()
                self.high = self.random.choice([self.table.top, self.table.pairs[0], Clocks(1, 1)])
            if self.odd():
                self.wait(self.random.choice([0, 0.04, 5]))
            self.launch(slots)
        self.loop.post(events.Stopped(0))
        self.wait(5)
        assert self.loop.decision.wish is NO_LEASE and self.asked[-1:] in ([], [NO_LEASE])
        assert all(map(math.isfinite, self.loop.meter.savings.totals()))
        stored = {kind.key: msgspec.json.encode(profile) for kind, profile in self.loop.meter.profiles()}
        return {key: msgspec.json.decode(text, type=Profile) for key, text in stored.items()}


@pytest.mark.parametrize("seed", range(16))
def test_any_events(seed):
    random, table, stored = Random(seed), TABLES[seed % 8 == 7], {}
    model = paper.nearest(table) if seed % 5 == 4 else default.embedded()
    for _ in range(2):
        stored = Storm(random, table, model, random.choice([0.01, 0.1, 0.5])).blow(stored)


def test_ever_new_kernels_take_bounded_room(monkeypatch):
    for module, name in ((meter, "MAX_KERNELS"), (meter, "MAX_KINDS"), (phases, "MAX_PHASES")):
        monkeypatch.setattr(module, name, 8)
    storm = Storm(Random(0), TABLES[0], default.embedded(), wildness=0)
    storm.loop.post(events.Configured(Settings()))
    for process in range(40):
        storm.loop.post(events.Declared(process, 0, "k", str(process), 1, Evidence()))
        for _ in range(20):
            start_s = storm.now_s
            storm.wait((0.01, 0.1)[process % 2])
            storm.loop.post(events.Finished(process, 0, 0, start_s, start_s, storm.now_s))
        storm.loop.post(events.Stopped(process, for_good=True))
    storm.wait(1)
    measured = storm.loop.meter
    assert len(measured.kernels) == len(measured.phases.known) == 8 and not measured.launches
