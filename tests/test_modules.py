"""CUDA modules in a job: their kernels' features, what those cost, and their names in the report."""

import json
import time

import pytest
from support import ROOT, eventually
from test_job import Child, Stage

from clfreq.analysis import modules as analysis
from clfreq.analysis.module_worker import unpack
from clfreq.core.errors import InputError
from clfreq.governor import modules, summary
from clfreq.reports import Report, merge
from clfreq.wire import shim

PTX = (ROOT / "tests/samples/cuda/kernels.ptx").read_bytes()
SCALE = "_ZN4demo5scaleIfLi4EEEvPT_S1_"


class CudaChild(Child):
    def load(self, number, ptx=PTX, **more):
        self.tell(shim.Binary(number, f"hash-{number}", len(ptx), is_module=True, **more), ptx)

    def kernel(self, module, name):
        self.tell(shim.Slot(len(self.counts), module, 1, name, self._settings, (1024,), api="cuda"))
        self.counts.append(0)
        return len(self.counts) - 1


@pytest.fixture
def new_job(tmp_path):
    """Gives a stage, and a process on it."""
    stages = []

    def new_job():
        stages.append(Stage())
        stages[-1].machine.cache.folder = tmp_path
        return stages[-1], CudaChild(stages[-1])

    yield new_job
    for stage in stages:
        stage.job.programs.close()


def settled(stage):
    eventually(lambda: stage.wait(0) or not stage.job.programs.modules.is_busy)
    return {kernel["symbol"] or kernel["name"]: kernel for kernel in stage.report()["kernels"]}


def test_a_kernel_gets_its_features_while_it_runs_and_keeps_its_key(new_job):
    stage, child = new_job()
    child.load(3)
    child.launch(slot := child.kernel(3, SCALE), 0.1)
    launch = stage.job.slots[slot].launch
    key = launch.kind.key
    kernel = settled(stage)[SCALE]
    assert kernel["features"]["gl_access"] == launch.evidence.shares["gl_access"] == pytest.approx(2 / 5)
    assert launch.kind.key == key and launch.kind.evidence.shares and not launch.kind.is_provisional
    assert (kernel["name"], kernel["api"]) == ("void demo::scale<float, 4>(float*, float)", "cuda")


def test_only_launched_kernels_are_counted_and_only_once(new_job, monkeypatch):
    asked, count = [], analysis.ModuleAnalyser.count
    monkeypatch.setattr(analysis.ModuleAnalyser, "count", lambda *given: asked.extend(given[3]) or count(*given))
    for _ in range(2):
        stage, child = new_job()
        child.load(3)
        child.load(5)
        for name in ("pairs", "absent", "tiles"):
            child.launch(child.kernel(3, name), 0.01)
            kernels = settled(stage)
        assert {name: one["analysed"] for name, one in kernels.items()} == {"pairs": 1, "absent": 0, "tiles": 1}
    assert asked == ["pairs", "absent", "tiles"]


def test_a_module_without_usable_ptx_is_the_same_program_and_no_fault(new_job, monkeypatch):
    found = []
    for ptx, more in ((b"", {}), (PTX, {"packing": "zstd", "unpacked_bytes": 100}), (PTX * 2, {})):
        monkeypatch.setattr(analysis, "MAX_KEPT_BYTES", len(PTX))
        stage, child = new_job()
        child.load(3, ptx, **more)
        child.launch(child.kernel(3, "pairs"), 0.01)
        kernel = settled(stage)["pairs"]
        found.append((kernel["program"], kernel["analysed"], kernel["error"], stage.report()["notes"]))
    assert found == [("000000000000", False, None, [])] * 3


def test_once_its_allowance_is_spent_nothing_waits_for_the_analysis(new_job, monkeypatch):
    monkeypatch.setattr(modules, "BURST_S", 0.001)
    monkeypatch.setattr(modules, "CORE_SHARE", 1e-4)
    stage, child = new_job()
    for number in (3, 5):
        child.load(number)
    child.launch(child.kernel(3, "pairs"), 0.01)
    settled(stage)
    child.launch(child.kernel(5, "tiles"), 0.01)
    time.sleep(0.3)
    assert {name: one["analysed"] for name, one in settled(stage).items()} == {"pairs": True, "tiles": False}
    child.end()
    assert not stage.job.slots
    worker = stage.job.programs.modules._analyser._worker._process
    stage.job.programs.close()
    assert worker.poll() is not None


def test_the_allowance_is_a_burst_and_then_a_share_of_a_core():
    allowance, now_s, used_s = modules.Allowance(0), 0.0, 0.0
    while now_s < 1000:
        now_s, used_s = now_s + 0.1, used_s + 0.1
        allowance.spend(0.1, now_s)
        now_s += allowance.rest_s(now_s)
    assert used_s == pytest.approx(modules.BURST_S + 1000 * modules.CORE_SHARE, abs=0.2)


@pytest.mark.parametrize("packing", ["lz4", "zstd"])
def test_unpacking_stops_at_the_declared_size(packing):
    import cramjam

    zeros = bytes(1 << 20)
    packed = cramjam.zstd.compress(zeros) if packing == "zstd" else cramjam.lz4.compress_block(zeros, store_size=False)
    assert len(unpack(bytes(packed), packing, len(zeros))) == len(zeros)
    for declared in (1000, 1 << 40):
        with pytest.raises(InputError):
            unpack(bytes(packed), packing, declared)


def test_time_shares_and_names_last_through_a_merge(new_job, tmp_path):
    paths = [tmp_path / "0.json", tmp_path / "1.json"]
    for rank, seconds in enumerate((0.1, 0.5)):
        stage, child = new_job()
        child.launch(child.kernel(3, SCALE), seconds)
        child.launch(child.kernel(0, "graph of 303 kernels (a1b2c3d4)"), 0.1)
        report = stage.report()
        assert report["kernels"][0]["time_share"] == pytest.approx(seconds / (seconds + 0.1), rel=0.01)
        report["ranks"][0]["rank"] = rank
        paths[rank].write_text(json.dumps(report))
    merged = merge.merge(paths)
    assert [kernel["time_share"] for kernel in merged["kernels"]] == pytest.approx([0.75, 0.25], rel=0.01)
    assert [kernel["symbol"] for kernel in merged["kernels"]] == [SCALE, None]
    table = str(Report(merged))
    assert "demo::scale<float, 4> " in table and "graph of 303 kernels (a1b2c3d4)" in table
    assert SCALE not in table + json.dumps([merged["gpus"], merged["phases"]])


def test_only_the_busiest_of_very_many_kernels_get_predictions(new_job, monkeypatch):
    monkeypatch.setattr(summary, "MOST_PREDICTED", 2)
    stage, child = new_job()
    child.load(3)
    for name, launches in {"tiles": 2, "bare": 5, "pairs": 4, "also bare": 1}.items():
        child.counts[child.kernel(3, name)] = launches
    predicted = {name: bool(kernel["predicted"]) for name, kernel in settled(stage).items()}
    assert predicted == {"tiles": False, "bare": True, "pairs": True, "also bare": True}
