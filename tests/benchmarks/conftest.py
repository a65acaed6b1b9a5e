import pytest


@pytest.fixture(autouse=True)
def _as_from_a_shell(monkeypatch):
    """These tests start pytest-benchmark, which refuses to time under xdist, as tridet does with a forced backend."""
    for name in ("PYTEST_XDIST_WORKER", "TRIDET_BACKEND"):
        monkeypatch.delenv(name, raising=False)
