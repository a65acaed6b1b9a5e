import pytest

from tridet.data import make_shapes


@pytest.fixture(scope="package")
def shapes(tmp_path_factory):
    return make_shapes(tmp_path_factory.mktemp("shapes"), train=12, val=5, size=(48, 64))


@pytest.fixture
def settings(shapes, tmp_path):
    """A run of a few seconds."""
    sizes = {"min_size": 48, "max_size": 64, "batch_size": 2, "steps": 6, "workers": 0}
    return {"data": shapes, "out": tmp_path / "run", "backbone": "random", "eval_every": 0, **sizes}
