import json
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
from made_up import CLOCKS, time_and_power, write_programs, write_sweep

from clfreq.cli import main
from clfreq.core.errors import InputError
from clfreq.core.features import shares
from clfreq.gpu import catalog
from clfreq.model import default, library
from clfreq.model.evidence import Evidence
from clfreq.training import embed, goodness
from clfreq.training.families import family

SAMPLES = Path(__file__).parent / "samples"
SHARED = Path(__file__).parents[2] / "shared"
COMPUTES = Evidence(shares({"float_add": 1}))


def predict(folder, choice="default", evidence=COMPUTES):
    table = catalog.lookup(folder)
    return library.find(table, choice).predict(evidence, table)


@pytest.fixture(autouse=True)
def no_folds_unless_asked(request, monkeypatch):
    """Each one costs a further fit."""
    if not request.node.name.startswith("test_the_fit_"):
        monkeypatch.setattr(goodness, "FOLDS", 0)


@pytest.fixture
def folder(tmp_path):
    return write_sweep(tmp_path / "sweep")


def test_a_trained_model_is_found_and_predicts_better(folder):
    before = predict(folder)
    assert main(["train", str(folder)]) == 0
    after = predict(folder)
    time, power = np.array([time_and_power(0, *pair) for pair in after.table.pairs]).T
    errors = [np.abs(curve.energy * time[-1] * power[-1] / (time * power) - 1).mean() for curve in (before, after)]
    assert (before.basis, after.basis) == ("extrapolated", "trained")
    assert errors[1] < min(0.03, errors[0])
    assert after.stock_power_w == pytest.approx(power[-1], rel=0.1)


def fit_of(capsys, *arguments):
    capsys.readouterr()
    assert main(["train", *map(str, arguments), "--json"]) == 0
    return json.loads(capsys.readouterr().out)["models"][0]["fit"]


def test_the_fit_is_judged_on_families_that_were_held_out(tmp_path, capsys):
    """A family that is unlike the other, with the same features, can only be predicted by a fit that has seen it."""
    sound = fit_of(capsys, write_sweep(tmp_path / "sound"))
    assert sound["workloads"] == 18 and sound["speedup_error"] < 0.1 and sound["captured"] > 0.9
    folder = write_sweep(tmp_path / "unlike", micro=0, apps=2)
    (folder / "workloads.csv").write_text("workload,float_add\napp-a,1\napp-b,1\n")
    assert fit_of(capsys, folder)["speedup_error"] > 0.25
    assert main(["train", str(folder)]) == 0 and "had not seen its family" in capsys.readouterr().out


@pytest.mark.parametrize(("micro", "apps", "held_out"), [(2, 3, 3), (2, 0, 2), (1, 0, None)])
def test_the_fit_of_the_papers_model_is_judged_on_applications_if_there_are_any(
    tmp_path, capsys, micro, apps, held_out
):
    pytest.importorskip("sklearn")
    folder = write_sweep(tmp_path / "sweep", micro, apps, {"3000": [900, 1200, 1500]})
    assert (fit_of(capsys, folder, "--model", "paper") or {}).get("workloads") == held_out


def test_the_fit_to_one_family_is_unknown(tmp_path, capsys):
    assert main(["train", str(write_sweep(tmp_path / "sweep", micro=0, apps=1))]) == 0
    assert "the fit is unknown" in capsys.readouterr().out


def test_the_papers_model_is_trained_and_found_apart(tmp_path):
    pytest.importorskip("sklearn")
    folder = write_sweep(tmp_path / "sweep", micro=4)
    assert main(["train", str(folder), "--model", "paper", "--no-smote"]) == 0
    assert (predict(folder, "paper").basis, predict(folder).basis) == ("trained", "extrapolated")


def mark_simulated(folder):
    device = folder / "device.json"
    device.write_text(json.dumps(json.loads(device.read_text()) | {"simulated": True}))


@pytest.mark.parametrize("kind", library.KINDS)
def test_a_simulated_sweep_is_no_model_of_the_real_gpu(tmp_path, monkeypatch, capsys, kind):
    if kind == "paper":
        pytest.importorskip("sklearn")
    mark_simulated(folder := write_sweep(tmp_path / "sweep", micro=4))
    assert main(["train", str(folder), "--model", kind, "--json"]) == 0
    (written,) = json.loads(capsys.readouterr().out)["models"]
    assert (predict(folder, kind).basis, predict(folder, written["path"]).basis) == ("extrapolated", "trained")
    monkeypatch.setenv("CLFREQ_NVML", "sim:v100-sxm2")
    assert predict(folder, kind).basis == "trained"


def test_simulated_and_real_sweeps_of_one_gpu_are_not_merged(tmp_path, folder, capfd):
    mark_simulated(other := write_sweep(tmp_path / "other"))
    assert main(["train", str(folder), str(other)]) == 2
    assert "one is a simulated Made-up 9000" in capfd.readouterr().err


def test_one_small_workload_with_counts_is_enough(tmp_path):
    folder = write_sweep(tmp_path / "sweep", micro=0, apps=1, clocks={"3000": [900, 1200, 1500]})
    (folder / "workloads.csv").write_text("workload,dram_bytes,fp32_ops,items,dram_util\napp-a,1e6,1e9,1e6,0.01\n")
    assert main(["train", str(folder)]) == 0
    curve = predict(folder, evidence=Evidence(utilisation={"dram_util": 0.01}))
    assert curve.basis == "trained" and curve.speedup[0] == pytest.approx(0.6, abs=0.08)


def test_folders_of_one_gpu_make_one_model(tmp_path, capsys):
    write_sweep(tmp_path / "all" / "micro", micro=4, apps=0)
    write_sweep(tmp_path / "all" / "apps", micro=0, apps=3, clocks={"3000": [700, 1100, 1500]})
    assert main(["train", str(tmp_path / "all"), "--output", str(tmp_path / "m.npz"), "--json"]) == 0
    (written,) = json.loads(capsys.readouterr().out)["models"]
    assert {"app-a", "micro-a"} <= set(library.load(Path(written["path"])).chips[0].families)


def test_kernels_and_whole_programs_of_one_gpu_are_fitted_apart(folder, tmp_path):
    programs = write_programs(tmp_path / "programs", apps=3)
    assert main(["train", str(programs)]) == 0
    assert predict(folder).basis == "sparse"
    assert main(["train", str(folder), str(programs)]) == 0
    model = library.find(catalog.lookup(folder))
    assert [chip.is_of_programs for chip in model.chips if chip.name == "Made-up 9000"] == [False, True]
    assert predict(folder).basis == "trained"


def test_rows_that_a_power_cap_flattened_do_not_teach_that_the_core_clock_is_free(tmp_path):
    folder = write_sweep(tmp_path / "sweep", micro=0, apps=1, clocks={"3000": CLOCKS["3000"]})
    rows = [(core, *time_and_power(0, min(core, 1200), 3000)) for core in CLOCKS["3000"]]
    lines = [f"app-a,{core},{time_ms},{power_w}" for core, time_ms, power_w in rows]
    (folder / "sweep.csv").write_text("\n".join(["workload,core_mhz,time_ms,power_w", *lines]))
    assert main(["train", str(folder)]) == 0
    curve = predict(folder)
    assert curve.speedup[curve.table.pairs.index((1200, 3000))] == pytest.approx(0.8, abs=0.06)


def test_too_few_rows_are_refused(tmp_path, capfd):
    assert main(["train", str(write_sweep(tmp_path / "sweep", clocks={"3000": [900, 1500]}))]) == 2
    assert "3 or more clock pairs" in capfd.readouterr().err


def test_only_the_papers_model_needs_the_extra(folder, monkeypatch, capfd):
    monkeypatch.setitem(sys.modules, "sklearn.svm", None)
    assert (main(["train", str(folder)]), main(["train", str(folder), "--model", "paper"])) == (0, 2)
    assert capfd.readouterr().err == "clfreq: this needs scikit-learn: pip install 'clfreq[train]'\n"


@pytest.mark.parametrize("kind", library.KINDS)
def test_files_of_the_first_format_still_load(folder, kind):
    curve = predict(folder, SAMPLES / f"model-{kind}-1.npz")
    assert curve.basis == "trained"
    assert curve.speedup[curve.table.pairs.index((900, 3000))] == pytest.approx(0.65, abs=0.15)


@pytest.mark.parametrize(
    "change, message",
    [
        ({"format": 2}, "upgrade clfreq"),
        ({"kind": "other"}, "kind 'other'"),
        ({"chips": 2}, "damaged"),
        ({"0.supply": np.ones(3)}, "damaged"),
        ({"0.watts": -1.0}, "damaged"),
        ({"0.noise": np.array([np.nan, 1])}, "not finite"),
        ({"0.name": np.array([{}], dtype=object)}, "damaged"),
    ],
)
def test_a_changed_model_file_is_refused(tmp_path, change, message):
    with np.load(SAMPLES / "model-default-1.npz") as stored:
        np.savez(tmp_path / "m.npz", **{**stored, **change})
    with pytest.raises(InputError, match=message):
        library.load(tmp_path / "m.npz")


def test_a_damaged_model_in_the_cache_costs_one_line(folder, capfd):
    path = library.fitted_path("Made-up 9000", "default")
    path.parent.mkdir(parents=True)
    shutil.copy(SAMPLES / "model-default-1.npz", path)
    assert predict(folder).basis == "trained"
    path.write_bytes(path.read_bytes()[:2000])
    assert predict(folder).basis == "extrapolated"
    assert capfd.readouterr().err.count("; using the embedded model\n") == 1


def test_families():
    assert family("Sobel3") == family("Sobel7") != family("SobolQRNG")
    assert family("VectorAddition_fp64") == family("vectorAdd")
    assert family("2mm") == family("gemm") and family("BlackScholes") == family("blackscholes")
    assert family("knn_4096") == family("knn_65536") != family("kmeans_4096")
    assert family("llm_b1_ctx2048") == family("llm_b128_ctx40000") and family("ViT_b") == family("ViT_t")
    assert family("bloom_forward") == family("gpt3-175b_backward") and family("STMV_NPT") == family("FactorIX_NVE")
    assert family("BScholes") == family("BlackScholes") and family("bert_bf16_b8_s128") == family("bert_fp32_b2_s512")


@pytest.mark.skipif(not (SHARED / "sweeps").is_dir(), reason="needs the measured sweeps in ../shared")
def test_the_embedded_model_is_what_training_gives():
    fresh = embed.fit_default(SHARED / "sweeps", SHARED / "programs", SHARED / "power-curves")
    for new, old in zip(fresh.chips, default.embedded().chips, strict=True):
        assert new.name == old.name
        assert new.supply == pytest.approx(old.supply, abs=1e-3) and new.bias == pytest.approx(old.bias, abs=5e-3)
