import math
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from made_up import time_and_power

from clfreq.core.clocks import Clocks, ClockTable
from clfreq.core.features import shares
from clfreq.core.policy import POLICIES, Policy
from clfreq.gpu import catalog
from clfreq.model import library, roofline
from clfreq.model.evidence import Evidence, Observation, Work
from clfreq.model.pareto import choose

SWEPT = ["a100-sxm4", "a100-sxm4-80gb", "gtx-titan-x", "quadro-rtx-8000", "v100-pcie", "v100-sxm2"]
SPARSE = ["h100-sxm", "h200"]
UNKNOWN = ClockTable.of("Made-up 9000", "", {1000: range(600, 1501, 20), 3000: range(600, 1501, 20)})


def loop(trips, items=2.0**24):
    return Work(8 * items, 2 * trips * items, int_ops=trips * items, global_ops=2 * items, items=items)


def predict(table, **evidence):
    return library.find(table).predict(Evidence(**evidence), table)


def measured(memory_part, *clocks):
    return [Observation(Clocks(*pair), *time_and_power(memory_part, *pair)) for pair in clocks]


def worst_error(curve, memory_part):
    time, power = np.array([time_and_power(memory_part, *pair) for pair in curve.table.pairs]).T
    stock_time, stock_power = time_and_power(memory_part, *curve.table.stock)
    ratios = curve.speedup * time / stock_time, curve.energy * stock_time * stock_power / (time * power)
    return np.abs(np.log(ratios)).max()


@pytest.mark.parametrize("gpu", catalog.names())
def test_every_gpu_tells_a_short_loop_from_a_long_one(gpu):
    table = catalog.named(gpu)
    short, long = predict(table, work=loop(1)), predict(table, work=loop(1024))
    assert short.basis == ("trained" if gpu in SWEPT else "sparse" if gpu in SPARSE else "extrapolated")
    assert roofline.memory_bound(loop(1), table) and not roofline.memory_bound(loop(1024), table)
    assert any(choose(short, Policy(name)) != choose(long, Policy(name)) for name in POLICIES)
    stock = table.pairs.index(table.stock)
    assert (short.speedup[stock], short.energy[stock], short.speedup_sd[stock], short.energy_sd[stock]) == (1, 1, 0, 0)
    assert 0.2 * table.power_limit_w < long.stock_power_w < table.power_limit_w


def test_a_stream_keeps_its_memory_clock_and_a_long_loop_gives_it_up():
    table = catalog.named("h200")
    assert [choose(predict(table, work=loop(n)), Policy("greenest")).mem_mhz for n in (1, 1024)] == [3201, 2201]


def test_too_few_loads_under_way_leave_the_memory_idle():
    table, words = catalog.named("h200"), 2.0**28
    wide, narrow, chained = (
        Work(8 * words, global_ops=2 * words, items=items, load_waits=waits)
        for items, waits in ((words / 4, words / 4), (2.0**15, words / 4), (words / 4, 2 * words))
    )
    assert [roofline.memory_bound(work, table) for work in (wide, narrow, chained)] == [True, False, False]
    assert roofline.time_ms(narrow, table) == pytest.approx(2**11 * 500e-6, rel=0.1)  # one load after another


def test_roofline_utilisations():
    table, items = catalog.named("h100-sxm"), 2.0**28
    assert roofline.utilisations(Work(dram_bytes=3.35e9), table, 2)["dram_util"] == pytest.approx(0.5, abs=0.01)
    assert roofline.utilisations(loop(1024), table)["dram_util"] < 0.05
    doubles = Work(dram_bytes=16 * items, fp64_ops=32 * items)
    assert roofline.memory_bound(doubles, table) and roofline.memory_bound(doubles, catalog.named("a100-sxm4"))
    assert not roofline.memory_bound(doubles, catalog.named("a40"))


def test_absolute_values_are_given_only_where_they_are_known():
    blank = predict(UNKNOWN)
    assert (blank.basis, blank.stock_power_w, blank.stock_time_ms) == ("extrapolated", None, None)
    timed = predict(UNKNOWN, observations=[Observation(UNKNOWN.stock, time_ms=4000.0)])
    assert (timed.basis, timed.stock_power_w) == ("measured", None)
    assert timed.stock_time_ms == pytest.approx(4000, rel=0.01)
    powered = predict(UNKNOWN, observations=[Observation(UNKNOWN.stock, power_w=90.0)])
    assert (powered.stock_power_w, powered.stock_time_ms) == (pytest.approx(90, rel=0.02), None)


@pytest.mark.parametrize("memory_part", [0, 0.5, 1])
def test_measurements_narrow_the_error_and_the_doubt(memory_part):
    probes = measured(memory_part, (1500, 3000), (1080, 3000), (1500, 1000))
    many = measured(memory_part, *UNKNOWN.pairs[::3])
    curves = [predict(UNKNOWN, observations=seen) for seen in ([], probes, probes + many)]
    errors = [worst_error(curve, memory_part) for curve in curves]
    assert errors[0] > errors[1] > errors[2] and errors[2] < 0.04
    for name in ("speedup_sd", "energy_sd"):
        doubts = [getattr(curve, name).mean() for curve in curves]
        assert doubts[0] > doubts[1] > doubts[2] > 0


def test_noisy_measurements_count_for_less_and_repeats_for_more():
    probes = measured(0, (1500, 3000), (1080, 3000))
    noisy, at = [replace(probe, noise=0.1) for probe in probes], UNKNOWN.pairs.index((1080, 3000))
    once, often, exact = (predict(UNKNOWN, observations=seen).speedup_sd[at] for seen in (noisy, noisy * 20, probes))
    assert once > often > exact


def test_clocks_off_the_table_and_no_row_at_stock():
    curve = predict(UNKNOWN, observations=measured(0, (1547, 3000), (1211, 3000), (873, 3000)))
    assert curve.stock_time_ms == pytest.approx(1, rel=0.015)
    assert curve.speedup[UNKNOWN.pairs.index((1000, 3000))] == pytest.approx(1000 / 1500, rel=0.02)


@pytest.mark.parametrize("gpu", ["v100-pcie", "v100-sxm2", "h200"])
@pytest.mark.parametrize("trips, follows_clock", [(1, True), (1024, False)])
def test_measurements_win_over_misleading_features(gpu, trips, follows_clock):
    table = catalog.named(gpu)
    low = table.nearest(round(0.72 * table.stock.core_mhz))
    speedup = low.core_mhz / table.stock.core_mhz if follows_clock else 1
    curve = predict(
        table,
        shares=shares({"gl_access": 2, "float_add": trips}),
        work=loop(trips),
        utilisation={"dram_util": 0.9 / trips},
        observations=[Observation(table.stock, 1, 200), Observation(low, 1 / speedup, 130)],
    )
    assert curve.speedup[table.pairs.index(low)] == pytest.approx(speedup, rel=0.03)


def test_stock_may_be_any_pair():
    table = catalog.named("h200")
    capped = replace(table, stock=Clocks(1500, 3201))
    free, held = predict(table), predict(capped)
    assert held.speedup == pytest.approx(free.speedup / free.speedup[table.pairs.index(capped.stock)], rel=1e-4)
    assert held.stock_power_w < free.stock_power_w


def test_a_swept_gpu_is_known_by_the_name_and_clocks_that_nvml_gives():
    live = replace(catalog.named("v100-sxm2"), name="Tesla V100-PCIE-32GB")
    assert predict(live).basis == "trained"


@pytest.mark.parametrize(
    "name, basis",
    [("NVIDIA H100 80GB HBM3", "sparse"), ("NVIDIA H100", "sparse"), ("NVIDIA H100 PCIe", "extrapolated")],
)
def test_the_h100_sxm_is_known_by_each_of_its_names(name, basis):
    table = replace(catalog.named("h100-sxm"), name=name)
    curve = predict(table, utilisation={"dram_util": 0.88})
    assert curve.basis == basis and not library.find(table).fitted_for(table)
    assert curve.speedup[table.pairs.index((1710, 2619))] > 0.95  # though its sweep was at another memory clock


@pytest.mark.parametrize("name, busy, saturated", [("dram_util", 0.3, 0.88), ("memory_util", 0.38, 1.0)])
def test_a_busy_memory_shows_that_the_core_clock_may_fall(name, busy, saturated):
    table = catalog.named("quadro-rtx-8000")
    low = table.pairs.index((1215, 6500))
    computes, blank, streams = (predict(table, utilisation=u) for u in ({name: busy}, None, {name: saturated}))
    assert computes.speedup[low] < 0.8 and streams.speedup[low] > 0.92
    assert streams.speedup_sd[low] < blank.speedup_sd[low]


def under_cap(core_mhz, is_reached):
    """A kernel that only computes, on a GPU whose cap holds it at 1200 MHz."""
    reached_mhz = min(core_mhz, 1200)
    clocks = Clocks(reached_mhz if is_reached else core_mhz, 3000)
    return Observation(clocks, *time_and_power(0, reached_mhz, 3000), is_reached=is_reached)


def test_a_curve_that_the_power_cap_flattens_is_not_taken_for_a_memory_bound_one():
    probes = [under_cap(core, is_reached=False) for core in (1500, 1080)]
    table = replace(UNKNOWN, power_limit_w=probes[0].power_w)
    speedups = dict(zip(table.pairs, predict(table, observations=probes).speedup, strict=True))
    assert speedups[1300, 3000] == pytest.approx(1, abs=0.015)
    assert speedups[700, 3000] == pytest.approx(700 / 1200, rel=0.06)
    reached = predict(table, observations=[replace(probe, is_reached=True) for probe in probes])
    assert reached.speedup[table.pairs.index((700, 3000))] > 1.08 * 700 / 1200


def test_nothing_is_gained_above_the_clock_that_the_cap_allows():
    seen = under_cap(1500, is_reached=True)
    free = replace(UNKNOWN, stock=seen.clocks, power_limit_w=2 * seen.power_w)
    capped = predict(replace(free, power_limit_w=seen.power_w), observations=[seen])
    assert capped.speedup[-1] == capped.energy[-1].round(2) == 1 and capped.speedup_sd[-1] > 0
    assert predict(free, observations=[seen]).speedup[-1] > 1.08


numbers = st.floats(1e-6, 1e9) | st.sampled_from([0.0, -1.0, math.inf, math.nan])
clocks = st.builds(Clocks, st.integers(0, 3000), st.sampled_from([405, 810, 877, 3505]))
evidence = st.builds(
    Evidence,
    st.none() | st.dictionaries(st.sampled_from(["gl_access", "sf", "int_add"]), numbers),
    st.none() | numbers,
    st.none() | st.builds(Work, numbers, numbers, numbers, global_ops=numbers, items=numbers),
    st.none() | st.dictionaries(st.sampled_from(["dram_util", "sm_util", "fp64_util", "memory_util"]), numbers),
    st.lists(
        st.builds(Observation, clocks, st.none() | numbers, st.none() | numbers, numbers, st.booleans()), max_size=5
    ),
)
TABLES = [catalog.named("gtx-titan-x"), UNKNOWN, ClockTable.of("One pair", "", {877: [1000]})]


@pytest.mark.filterwarnings("error")
@settings(deadline=None, max_examples=100)
@given(evidence, st.sampled_from(TABLES))
def test_any_evidence_gives_a_usable_curve(known, table):
    curve = library.find(table).predict(known, table)
    assert np.isfinite([curve.speedup, curve.energy, curve.speedup_sd, curve.energy_sd]).all()
    assert (curve.speedup > 0).all() and (curve.energy > 0).all()
    assert all(value is None or 0 < value < math.inf for value in (curve.stock_time_ms, curve.stock_power_w))
    assert choose(curve, Policy()) in table.pairs


def test_embedded_models_are_small():
    assert sum(path.stat().st_size for path in catalog.DATA.rglob("*.npz")) <= 2_000_000
