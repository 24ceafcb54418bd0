"""The report of one ``managed`` block."""

import json

import pytest
from support import by_name, cuda_program, launch_counts, program, run

from clfreq.reports import reader

BLOCKS = """
    import json
    with clfreq.managed(policy="energy") as whole:
        context = Context()
        context.launch("spin", 50_000, times=4)
        context.ran()
        with clfreq.managed(max_slowdown="20%") as inner:
            context.launch("stream", 50_000, times=40)
            context.ran()
            so_far = inner.report().to_dict()
            context.launch("spin", 50_000, times=2)
            context.ran()
        context.launch("stream", 50_000, times=3)
        context.ran()
    with clfreq.managed() as empty:
        pass
    inner.report().save(sys.argv[1])
    print(json.dumps([so_far, *(one.report().to_dict() for one in (inner, whole, empty, clfreq)), inner._repr_html_()]))
"""


def test_a_block_reports_itself_alone(tmp_path, cuda_gpu):
    done = run([*cuda_program(BLOCKS, "import clfreq"), tmp_path / "inner.json"])
    so_far, inner, whole, empty, job, html = json.loads(done.stdout)
    assert launch_counts(so_far) == {"stream": 40}
    assert launch_counts(inner) == {"stream": 40, "spin": 2}
    assert launch_counts(whole) == launch_counts(job) == {"stream": 43, "spin": 6}
    assert not empty["kernels"] and not empty["switches"]
    assert [(one["policy"], one["max_slowdown"]) for one in (inner, whole)] == [("balanced", 0.2), ("greenest", None)]
    (part,), (all_of_it,) = inner["gpus"], whole["gpus"]
    assert part["began_unix_s"] > all_of_it["began_unix_s"] + 0.2 and 2.1 < part["time_s"] < all_of_it["time_s"] - 0.35
    assert 0 < part["saved_j"] < part["energy_j"] < all_of_it["energy_j"]
    assert part["counter_j"][1] - part["counter_j"][0] == pytest.approx(part["energy_j"])
    assert all(0 <= row[0] <= part["time_s"] + 0.001 for row in part["timeline"])
    assert by_name(inner)["stream"]["time_share"] == pytest.approx(40 / 42, abs=0.03)
    assert reader.read(tmp_path / "inner.json")["switches"] == part["switches"] > 0
    assert "<table>" in html and "<td>stream</td>" in html and "<script" not in html


def test_a_kernel_that_is_analysed_after_its_block_has_ended_is_still_the_blocks(tmp_path, gpu):
    body = """
        blocks = []
        for times in (1, 2):
            with clfreq.managed(mode="observe") as block:
                [launch("stream").wait() for _ in range(times)]
            blocks.append(block)
        print(json.dumps([block.report().to_dict() for block in blocks]))
    """
    reports = json.loads(run(program(tmp_path, body, "import clfreq, json")).stdout)
    assert [launch_counts(report) for report in reports] == [{"stream": 1}, {"stream": 2}]
    assert all(report["kernels"][0]["analysed"] and "balanced" in report["gpus"][0]["forecast"] for report in reports)
