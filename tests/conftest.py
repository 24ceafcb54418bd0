import os
import subprocess

import pytest
import support


@pytest.fixture(autouse=True)
def own_folders(tmp_path, monkeypatch):
    """No test sees the user's settings, cache or journal. Observe mode, which only takes away, is kept."""
    for name in list(os.environ):
        if name.startswith(("CLFREQ_", "_CLFREQ_")) and name not in ("CLFREQ_CLANG", "CLFREQ_MODE"):
            monkeypatch.delenv(name)
    monkeypatch.setenv("CLFREQ_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("CLFREQ_STATE_DIR", str(tmp_path / "state"))


@pytest.fixture
def gpu(monkeypatch):
    """A simulated A100, whose stock clock is 1410 MHz. The test fails unless it ends as it was found."""
    (simulated,) = support.simulate(monkeypatch)
    found = simulated.settings()
    yield simulated
    support.eventually(lambda: simulated.settings() == found)


@pytest.fixture
def cuda_gpu(gpu, monkeypatch):
    """The same, with the simulated CUDA driver."""
    support.simulate_cuda(monkeypatch)
    return gpu


@pytest.fixture(scope="session")
def cuda_driver_of(tmp_path_factory):
    """Builds the simulated driver as that of another CUDA version: 11040 or 14000."""
    folder = tmp_path_factory.mktemp("drivers")

    def build(version):
        library, sources = folder / f"{version}.so", support.ROOT.glob("c_src/simulated_cuda/*.c")
        flags = "-shared", "-fPIC", "-pthread", "-D_GNU_SOURCE", "-Wl,-Bsymbolic,-z,nodelete,-soname,libcuda.so.1"
        if not library.exists():
            subprocess.run(["cc", *flags, f"-DDRIVER_VERSION={version}", *sources, "-o", library], check=True)
        return library

    return build
