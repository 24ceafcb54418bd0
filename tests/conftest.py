import os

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
