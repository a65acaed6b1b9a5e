import pytest

from tests.support import toy
from tridet.data import make_shapes


@pytest.fixture(scope="package")
def shapes(tmp_path_factory):
    return make_shapes(tmp_path_factory.mktemp("shapes"), train=12, val=5, size=(48, 64))


@pytest.fixture
def settings(shapes, tmp_path, monkeypatch):
    """A run of a fraction of a second. Plotting would take longer than the run, and the commands' tests cover it."""
    monkeypatch.setattr("tridet.training.run.folder.plot_curves", lambda log, path: path.write_text(str(len(log))))
    sizes = {"min_size": 48, "max_size": 64, "batch_size": 2, "steps": 6, "workers": 0}
    return {"data": str(shapes), "out": str(tmp_path / "run"), "eval_every": 0, **sizes, **toy.settings()}
