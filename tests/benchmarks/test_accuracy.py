import pytest
import torch

from bench.accuracy import train_stock
from tridet import models
from tridet.data import load_dataset, make_shapes
from tridet.diagnostics.agreement import assert_agree
from tridet.training import train
from tridet.training.recipes import from_recipe

# Every anchor and proposal is sampled, so nothing is left to chance.
RCNN = {"rpn": {"locations": "anchor", "samples": 10**4, "train_post_nms": 8}, "roi": {"aligned": False, "samples": 64}}


@pytest.mark.slow
@pytest.mark.parametrize(
    "model", [{"model": "fcos_tiny", "preset": "torchvision"}, {"model": "faster_rcnn_tiny", "model_options": RCNN}]
)
def test_with_torchvisions_conventions_both_sides_learn_the_same_weights(model, tmp_path, monkeypatch):
    from_config = models.from_config
    monkeypatch.setattr(models, "from_config", lambda config: from_config(config).double())
    data = make_shapes(tmp_path / "shapes", train=4, val=1, size=(64, 64))
    settings = {"data": str(data), "out": tmp_path / "run", "backbone": "random", "device": "cpu", "eval_every": 0}
    settings |= {"min_size": 64, "batch_size": 2, "steps": 3, "optimizer": "sgd", "scale_jitter": 0.0, **model}
    ours = train(**settings).model
    theirs = train_stock(from_recipe(settings), load_dataset(data))
    first = train(**settings | {"lr": 0, "steps": 1}, overwrite=True).model
    with torch.no_grad():
        for (name, start), our_weight, their_weight in zip(
            first.named_parameters(), ours.parameters(), theirs.parameters()
        ):
            assert_agree(our_weight - start, their_weight - start, 1e-3, name=name)
