import json
from pathlib import Path

import pytest
from made_up import write_sweep

from clfreq.cli import main
from clfreq.core.errors import InputError
from clfreq.core.features import FEATURES
from clfreq.core.policy import POLICIES
from clfreq.gpu import catalog
from clfreq.prediction import predict

SOURCE = """
#ifndef SCALE
#define SCALE 1.5f
#endif
__kernel void loop(__global const float *in, __global float *out, int n) {
    float x = in[get_global_id(0)];
    for (int k = 0; k < n; k++) x = x * SCALE + 0.5f;
    out[get_global_id(0)] = x;
}
__kernel void copy(__global const float *in, __global float *out) { out[get_global_id(0)] = in[get_global_id(0)]; }
"""


@pytest.fixture
def kernel(tmp_path):
    (tmp_path / "kernel.cl").write_text(SOURCE)
    return str(tmp_path / "kernel.cl")


@pytest.fixture
def run(capfd):
    def kernels(*arguments):
        assert main(["predict", *map(str, arguments), "--json"]) == 0
        printed = json.loads(capfd.readouterr().out)
        assert printed["format"] == 1
        return printed["kernels"]

    return kernels


@pytest.mark.parametrize("model", ["default", "paper"])
def test_json_and_python_give_the_same(kernel, run, model):
    printed = run(kernel, "--gpu", "v100-sxm2", "--model", model)
    assert printed == [found.to_dict() for found in predict(SOURCE, "v100-sxm2", model=model)]
    assert [found["name"] for found in printed] == ["loop", "copy"]
    for found in printed:
        assert tuple(found["features"]) == FEATURES and sum(found["features"].values()) == pytest.approx(1)
        points = {(point["core_mhz"], point["mem_mhz"]): point for point in found["points"]}
        assert tuple(points) == catalog.named("v100-sxm2").pairs and found["basis"] == "trained"
        assert tuple(found["choices"]) == POLICIES
        assert all(points[choice["core_mhz"], choice["mem_mhz"]]["pareto"] for choice in found["choices"].values())


@pytest.mark.parametrize("gpu", ["gtx-titan-x", "v100-sxm2", "a100-sxm4", "h200"])
def test_the_loop_count_changes_the_clocks(gpu):
    short, long = (predict(SOURCE, gpu, global_size=1 << 24, args={"n": n}) for n in (1, 1024))
    assert short[0].features == long[0].features
    policies = ["balanced"] if gpu == "h200" else ["balanced", "greenest"]  # there, both are greenest at the knee
    assert all(short[0].choices[policy] != long[0].choices[policy] for policy in policies)
    assert short[1] == long[1]


def test_flags_reach_the_analysis_and_the_policies(kernel, run):
    launch = kernel, "--gpu", "h100-sxm", "--global", "4096,4096", "--arg", "n=1024"
    free, capped = run(*launch)[0], run(*launch, "--max-slowdown", "2%", "--options", "-DSCALE=sin(x)")[0]
    assert free["features"]["sf"] == 0 < capped["features"]["sf"]
    assert free["choices"]["greenest"]["core_mhz"] < 1600 < 1900 < capped["choices"]["greenest"]["core_mhz"]


def test_rows_of_features_refined_by_measurements(tmp_path, run):
    pytest.importorskip("matplotlib")
    folder = write_sweep(tmp_path / "sweep", micro=0, apps=2)
    (folder / "workloads.csv").write_text("workload\napp-a\napp-b\nunmeasured\n")
    files = "--workloads", folder / "workloads.csv", "--gpu", folder / "device.json", "--observed", folder / "sweep.csv"
    computes, streams, unmeasured = run(*files, "--plot", tmp_path / "fronts.png")
    assert [found["basis"] for found in (computes, streams, unmeasured)] == ["measured", "measured", "extrapolated"]
    assert [found["choices"]["balanced"]["mem_mhz"] for found in (computes, streams)] == [1000, 3000]
    low, high = computes["points"][0]["speedup_interval"]
    assert low < 0.4 < high < 0.42
    assert (tmp_path / "fronts.png").read_bytes().startswith(b"\x89PNG")


def test_measured_rows_are_matched_in_any_case_or_named(tmp_path, capfd):
    def predicted(*names):
        rows = [f"{name},{mhz},{1312 / mhz},{mhz / 7}" for name, mhz in zip(names, (1312, 900, 600), strict=True)]
        (tmp_path / "seen.csv").write_text("\n".join(["workload,core_mhz,time_ms,power_w", *rows]))
        files = "--workloads", str(tmp_path / "workloads.csv"), "--observed", str(tmp_path / "seen.csv")
        main(["predict", "--gpu", "v100-sxm2", "--json", *files])
        return capfd.readouterr()

    (tmp_path / "workloads.csv").write_text("workload\nStencil\nfft\nFFT\n")
    clean = predicted("Stencil", "Stencil", "Stencil")
    assert predicted("Stencil", "stencil", "STENCIL") == clean and not clean.err
    out, err = predicted("FFT", "Fft", "stencill")
    assert [kernel["basis"] for kernel in json.loads(out)["kernels"]] == ["trained", "trained", "measured"]
    assert "passing over the rows of 'Fft', 'stencill'" in err and err.count("\n") == 1
    assert "has no row whose workload is Stencil" in predicted("a", "b", "c").err


def test_the_table_says_that_it_is_predicted(kernel, capsys):
    assert main(["predict", kernel, "--gpu", "h200"]) == 0
    text = capsys.readouterr().out
    assert "loop on NVIDIA H200: predicted, from sweeps of fewer than five programs" in text
    assert all(text.count(policy) == 2 for policy in POLICIES)


@pytest.mark.parametrize(
    "arguments, cause",
    [
        (["--gpu", "voodoo2"], "unknown GPU"),
        (["--arg", "m=1"], "no scalar argument 'm'"),
        (["--arg", "n"], "NAME=NUMBER"),
        (["--global", "0"], "positive whole numbers"),
        (["--max-slowdown", "5"], "percentage"),
        (["--model", "best"], "not default, paper or a file"),
        (["--model", __file__], "not a clfreq model"),
        (["--plot", "fronts.doc"], ".png"),
        (["--workloads", "rows.csv"], "either"),
        (["--observed", "absent.csv"], "cannot read"),
    ],
)
def test_bad_input_gets_one_line(kernel, capfd, arguments, cause):
    assert main(["predict", kernel, "--gpu", "t4", *arguments]) == 2
    out, err = capfd.readouterr()
    assert not out and err.count("\n") == 1 and cause in err


def test_a_member_is_given_or_else_said_to_be_guessed(tmp_path, run, capfd):
    path = tmp_path / "kernel.clcpp"
    path.write_text("""struct Base { int steps; }; template <class T> struct Job : Base { T gain; };
        kernel void relax(global float *x, Job<float> p) {
            float v = x[get_global_id(0)];
            for (int i = 0; i < p.steps; i++) v = v * p.gain + 1;
            x[get_global_id(0)] = v;
        }""")
    launch = str(path), "--gpu", "v100-sxm2", "--global", "16777216"
    (guessed,), (given,) = run(*launch), run(*launch, "--arg", "p.steps=4096", "--arg", "p.gain=0.5f")
    assert (guessed["guessed_bounds"], given["guessed_bounds"]) == ({"p.steps": 16}, {})
    assert guessed["choices"]["greenest"]["core_mhz"] < given["choices"]["greenest"]["core_mhz"]
    assert run(*launch[:3])[0]["guessed_bounds"] == {"p.steps": None}
    assert main(["predict", *launch]) == 0
    assert "Guessed loop bounds: p.steps = 16\n" in capfd.readouterr().out
    assert main(["predict", *launch, "--arg", "p=1"]) == 2
    assert "it has p.steps, p.gain" in capfd.readouterr().err


def test_cuda_kernels_are_demangled(tmp_path, run, capfd):
    ptx = str(Path(__file__).with_name("samples") / "cuda/kernels.ptx")
    plain, *_, last = run(ptx, "--gpu", "t4")
    assert plain["symbol"] is None and last["symbol"].startswith("_Z") and last["name"].startswith("demo::roots(")
    (tmp_path / "seen.csv").write_text(f"workload,core_mhz,mem_mhz,time_ms,power_w\n{last['symbol']},1590,5001,1,60\n")
    assert main(["predict", ptx, "--gpu", "t4", "--observed", str(tmp_path / "seen.csv")]) == 0
    assert "demo::roots on Tesla T4: predicted, refined by measurements" in capfd.readouterr().out


def test_a_bad_kernel_raises():
    with pytest.raises(InputError, match="undeclared"):
        predict("__kernel void k() { x = 1; }", "t4")
