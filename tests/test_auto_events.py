"""No sequence of events makes the state machine raise, wish for what it may not have, or grow without bound."""

import json
import math
from random import Random

import pytest
from clfreq.governor.auto import Auto
from clfreq.governor.card import STOCK, Card
from clfreq.governor.kinds import Kind, Launch
from clfreq.governor.lookahead import LOOKAHEADS

from clfreq.core.clocks import Clocks, ClockTable
from clfreq.core.errors import InputError
from clfreq.core.features import FEATURES, shares
from clfreq.core.policy import POLICIES, Policy
from clfreq.core.settings import Settings
from clfreq.governor import phases, profiles, tracker
from clfreq.model import default, paper
from clfreq.model.evidence import Evidence, Work

pytestmark = pytest.mark.filterwarnings("error")
TABLES = (
    ClockTable.of("Two memories", "ampere", {800: range(300, 1201, 150), 5000: range(300, 1801, 150)}),
    ClockTable.of("One pair", "hopper", {1000: [1000]}),
)


def some_settings(random):
    policy = Policy(random.choice(POLICIES), random.choice([None, None, 0, 0.03, 2]))
    return Settings(policy, clocks=random.choice([None] * 7 + [(900, None)]), host_w=random.choice([0, 0, 300]))


def some_launches(random, stored):
    launches = []
    for key in map(str, range(random.choice([1, 2, 6]))):
        work = random.choice([None, Work(), Work(dram_bytes=1e9, fp32_ops=1e8, items=1e6)])
        kind = Kind(key, key, random.choice([Evidence(), Evidence(shares({random.choice(FEATURES): 1}), work=work)]))
        if key in stored:
            profiles.recall(kind, stored[key])
        launches += [(Launch(kind, size), 10 ** random.uniform(-4, 0.3)) for size in (1, 1.3)]
    return launches


def storm(random, table, model, stored):
    auto = Auto(Card(table, model), some_settings(random), random.random() < 0.7, random.choice(LOOKAHEADS))
    launches, now_s, energy_j = some_launches(random, stored), random.choice([0, 1e6]), 0.0
    wildness, watts = random.choice([0.01, 0.1, 0.5]), random.choice([0, 200, 200, 1e-6])
    reads_clocks, obeys = random.random() < 0.8, random.random() < 0.8

    def odd():
        return random.random() < wildness

    def wait(seconds):
        nonlocal now_s, energy_j
        for _ in range(ticks := min(1 + int(seconds / 0.02), 8)):
            now_s += seconds / ticks
            energy_j = 0 if odd() and odd() else energy_j + watts * seconds / ticks * random.lognormvariate(0, wildness)
            reached = table.stock if auto.timeline.asked == STOCK else auto.timeline.asked
            auto.sampled(now_s, (Clocks(random.randint(1, 3000), 877) if odd() else reached) if reads_clocks else None)
            if now_s >= auto.counter.read_at_s:
                auto.counted(now_s, energy_j)
            assert auto.decide(now_s) > now_s
            assert auto.wish in (None, STOCK) or auto.wish in table.pairs
            if obeys:
                auto.timeline.switched(
                    now_s, now_s + 0.004, (random.choice(table.pairs) if odd() and odd() else auto.wish) or STOCK
                )

    for _ in range(150):
        if odd() and odd():
            auto.settings, auto.is_shared = some_settings(random), odd()
            auto.card.limit(Clocks(0, 0), random.choice([table.top, table.pairs[0], Clocks(1, 1)]))
            auto.abandon()
        if odd():
            wait(random.choice([0, 0.04, 5]))
        (launch, usual_s), start_s = random.choice(launches), now_s - odd() * random.random()
        if not odd():
            auto.started(launch, start_s)
        wait(0 if odd() else usual_s * random.lognormvariate(0, 3 * wildness))
        bag = [(one, random.randint(1, 50)) for one, _ in random.sample(launches, 2)] * odd()
        auto.ended(launch, (start_s - odd(), start_s, now_s - odd() * random.random()), bag)
    assert math.isfinite(auto.ledger.stock_s + auto.ledger.lost_s)
    return {kind.key: json.loads(json.dumps(p, allow_nan=False)) for kind, p in profiles.learned(auto).items()}


def test_any_events(seeds=range(40)):
    for seed in seeds:
        random, table = Random(seed), TABLES[seed % 8 == 7]
        model = paper.nearest(table) if seed % 5 == 4 else default.embedded()
        storm(random, table, model, storm(random, table, model, {}))


def test_ever_new_kernels_take_bounded_room(monkeypatch):
    monkeypatch.setattr(tracker, "MAX_KERNELS", 8)
    monkeypatch.setattr(phases, "MAX_PHASES", 8)
    auto, now_s = Auto(Card(TABLES[0], default.embedded()), Settings()), 0.0
    for number in range(200):
        launch, took_s = Launch(Kind(str(number), "k", Evidence())), (0.01, 0.1)[number % 2]
        for _ in range(30):
            auto.ended(launch, (0, now_s, now_s := now_s + took_s))
    assert len(auto.kernels) == len(auto.phases.known) == 8


def test_an_unknown_lookahead_is_refused():
    with pytest.raises(InputError, match="CLFREQ_LOOKAHEAD is 'oracle'"):
        Auto(Card(TABLES[0], default.embedded()), Settings(), lookahead="oracle")
