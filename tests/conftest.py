import os

import pytest


@pytest.fixture(autouse=True)
def own_folders(tmp_path, monkeypatch):
    """No test sees the user's settings, cache or journal. Observe mode, which only takes away, is kept."""
    for name in list(os.environ):
        if name.startswith(("CLFREQ_", "_CLFREQ_")) and name not in ("CLFREQ_CLANG", "CLFREQ_MODE"):
            monkeypatch.delenv(name)
    monkeypatch.setenv("CLFREQ_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("CLFREQ_STATE_DIR", str(tmp_path / "state"))
