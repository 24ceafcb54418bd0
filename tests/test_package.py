"""The ways to install clfreq, each running the main job away from the checkout."""

import json
import re
import shutil
import subprocess
import sys
import sysconfig
import venv

import pynvml
import pytest
from support import ROOT, SLOW, cuda_program, launch_counts, program, run

from clfreq.gpu import simulated_cuda
from clfreq.gpu.simulated import Simulation
from clfreq.system.folders import state_dir


@pytest.fixture
def checkout(tmp_path):
    """A clean copy of the project, as a git repository."""
    if not (ROOT / ".git").exists():
        pytest.skip("needs a git checkout")
    copy = tmp_path / "checkout"
    for name in run(["git", "ls-files", "-co", "--exclude-standard"], cwd=ROOT).stdout.splitlines():
        if (ROOT / name).is_file():
            (copy / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, copy / name)
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.org"]
    for step in (["init"], ["add", "."], ["commit", "-m", "copy"]):
        subprocess.run([*git, *step], cwd=copy, check=True, capture_output=True)
    return copy


def install_and_run(folder, what, **build_variables):
    """Into an environment whose path has a space. It borrows only its dependencies from this one."""
    home = folder / "new home"
    venv.create(home)
    python = home / "bin/python"
    run([sys.executable, "-m", "pip", "--python", python, "install", "--no-deps", what], **build_variables)
    (next(home.glob("lib/*/site-packages")) / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    assert str(home) in run([python, "-c", "import clfreq; print(clfreq.__file__)"], cwd=folder).stdout
    script = program(folder, "launch('stream'); print(clocks_seen(1)[0])")[1]
    variables = {"CLFREQ_SWITCH": "launch", "CLFREQ_REPORT": "r.json"}
    wrapper = [home / "bin/clfreq", "run", "--policy", "energy", "--"]
    for prefix, policy in ((wrapper, ""), ([], "energy")):
        done = run([*prefix, python, script], cwd=folder, CLFREQ_POLICY=policy, **variables)
        (kernel,) = json.loads((folder / "r.json").read_text())["kernels"]
        assert int(done.stdout) == kernel["choice"]["core_mhz"] < 1410
        assert (kernel["analysed"], done.stderr) == (True, "")
    simulated_driver = next(home.glob(f"lib/*/site-packages/clfreq/gpu/{simulated_cuda.LIBRARY.name}"))
    variables = simulated_cuda.variables(Simulation("", state_dir()), {}, simulated_driver)
    command = [python, *cuda_program("Context().launch('spin', times=3)")[1:]]
    done = run(command, cwd=folder, CLFREQ_POLICY="energy", CLFREQ_REPORT="r.json", **variables)
    assert (launch_counts(json.loads((folder / "r.json").read_text())), done.stderr) == ({"spin": 3}, "")


def test_the_installed_pynvml_has_every_name_that_is_used():
    """A missing query would pass for one that the GPU cannot answer. ``make test-lowest`` runs this at the bound."""
    source = "".join(path.read_text() for path in ROOT.glob("clfreq/gpu/*.py"))
    names = {*re.findall(r"pynvml\.(\w+)", source), *re.findall(r'"(nvmlDevice\w+)"', source)}
    names |= {f"nvmlDevice{query}" for query in re.findall(r'"(Get[A-Z]\w+)"', source)}
    assert len(names) > 30 and not names - set(dir(pynvml))


@SLOW  # `make test-wheel` runs a job from a wheel too
def test_a_wheel_built_from_the_sdist(tmp_path, checkout, gpu):
    run([sys.executable, "-m", "build", "--outdir", tmp_path / "dist", checkout])
    shutil.rmtree(checkout)
    install_and_run(tmp_path, next(tmp_path.glob("dist/*.whl")))


@SLOW
def test_from_git(tmp_path, checkout, gpu):
    install_and_run(tmp_path, f"git+file://{checkout}")


@SLOW
def test_from_git_on_a_machine_without_a_c_compiler(tmp_path, checkout, gpu):
    install_and_run(tmp_path, f"git+file://{checkout}", CC="false")
