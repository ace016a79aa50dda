import pytest


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    """A cache of the test's own."""
    monkeypatch.setenv("KFP_TRAINJOB_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"
