import os

import numpy as np
import pyopencl as cl
import pytest

from clfreq.core.features import FEATURES
from clfreq.training.calibration_bench import Bench, devices
from clfreq.training.cases import analysed, micro_cases
from clfreq.training.microbenchmarks import LANES, microbenchmarks, program

OVERHEAD = 7  # operations of a kind that finding a work-item's word and joining the results may add


def test_there_are_nine_for_each_feature_and_sixteen_mixes():
    benchmarks = microbenchmarks()
    assert len({each.source.partition("(")[2] for each in benchmarks}) == len(benchmarks) == 106
    for feature in FEATURES:
        assert [each.operations for each in benchmarks if each.pattern == feature] == [
            {feature: 2**power} for power in range(9)
        ]


@pytest.mark.parametrize("pattern", [*FEATURES, "mix"])
def test_the_optimiser_keeps_the_operations(pattern):
    kernels = analysed(program(pattern))
    for each in microbenchmarks():
        for feature, found in kernels[each.name].counts.items() if each.pattern == pattern else ():
            wanted = LANES * (2 * each.accesses if feature == "gl_access" else each.operations.get(feature, 0))
            assert wanted <= found <= wanted + OVERHEAD * (feature in ("int_add", "int_bw")), (each.name, feature)


def test_each_moves_its_input_once():
    for case in micro_cases(1 << 20):
        assert case.describe(case.prepare()).work["dram_bytes"] == pytest.approx(8 << 20, rel=0.02), case.name


def test_each_runs_and_its_results_still_depend_on_the_input():
    bench = Bench(devices()[0])
    for case in micro_cases(256)[:: 1 if os.environ.get("SLOW_TESTS") else 4]:
        launch = case.prepare()
        results = np.zeros(256, np.uint32)
        cl.enqueue_copy(bench.queue, bench.buffer(launch.arguments[0]), results)
        with bench.repeating(case, launch):
            cl.enqueue_copy(bench.queue, results, bench.buffer(launch.arguments[0]))
        assert len(set(results)) > 1, case.name
