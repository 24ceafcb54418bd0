"""Traces of an H200, played again and set against the program's own timing. ``benchmarks/progress`` recorded them."""

import json
import lzma

import pytest
from progress.analysis import analyse
from support import ROOT

SAMPLES = ROOT / "tests/samples/h200"


@pytest.fixture(scope="module")
def findings(tmp_path_factory):
    found = {}
    for name in ("one-queue", "side-by-side", "two-queues", "transfers", "tiny"):
        path = tmp_path_factory.mktemp(name) / "trace.jsonl"
        trace, timing = (
            lzma.decompress((SAMPLES / f"{name}.{end}.xz").read_bytes()) for end in ("jsonl", "timing.json")
        )
        path.write_bytes(trace)
        found[name] = analyse(path, json.loads(timing))
    return found


def test_progress_is_the_programs_own(findings):
    """In ``two-queues`` one queue starves the other, and its progress comes in lumps that take seconds.

    In ``transfers`` the pace dips and recovers, and is measured anew each time.
    """
    for name in findings.keys() - {"two-queues"}:
        for half in findings[name].halves:
            assert abs(half.launches_per_s.error) < 0.01 and half.known > 0.98, name


def test_durations_are_right_however_work_overlaps(findings):
    for name, tolerance in (("one-queue", 0.002), ("side-by-side", 0.015), ("two-queues", 0.02), ("transfers", 0.02)):
        for half in findings[name].halves:
            assert abs(half.duration_s.error) < tolerance, name


def test_launches_of_microseconds_are_timed_by_their_runs(findings):
    for half in findings["tiny"].halves:
        assert half.duration_s.measured == pytest.approx(half.in_run_s, rel=0.03)


def test_a_kernel_that_its_data_makes_a_tenth_longer_is_seen_to_be(findings):
    for name, tolerance in (("one-queue", 0.002), ("side-by-side", 0.01), ("two-queues", 0.025), ("transfers", 0.02)):
        assert findings[name].lengthening.measured == pytest.approx(1.1, abs=tolerance), name
