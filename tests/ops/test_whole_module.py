"""`tridet.ops` can replace `torchvision.ops` in any import."""

import importlib
import inspect
import pickle

import pytest
import torchvision

from tridet import ops

WITH_KERNELS = {
    *("nms", "batched_nms", "box_iou", "generalized_box_iou", "sigmoid_focal_loss"),
    *("generalized_box_iou_loss", "distance_box_iou_loss", "complete_box_iou_loss"),
    *("roi_align", "RoIAlign", "roi_pool", "RoIPool", "MultiScaleRoIAlign"),
}


def public(module):
    return {name for name in dir(module) if not name.startswith("_")}


def test_dir_and_star_import_have_every_name():
    assert public(torchvision.ops) <= public(ops)
    starred = {}
    exec("from tridet.ops import *", starred)
    assert set(torchvision.ops.__all__) <= set(starred)


def test_names_without_a_kernel_are_torchvisions():
    replaced = {name for name in torchvision.ops.__all__ if getattr(ops, name) is not getattr(torchvision.ops, name)}
    assert replaced == WITH_KERNELS
    assert all(getattr(torchvision.ops, name).__module__.startswith("torchvision.") for name in WITH_KERNELS)


@pytest.mark.parametrize(
    "name",
    [name for name in sorted(public(torchvision.ops)) if inspect.ismodule(getattr(torchvision.ops, name))]
    + ["roi_align", "roi_pool", "stochastic_depth"],
)
def test_a_submodule_has_the_drop_ins_and_all_else(name):
    original, mirror = (importlib.import_module(f"{package}.ops.{name}") for package in ("torchvision", "tridet"))
    for attribute in public(original):
        assert getattr(mirror, attribute) is getattr(ops if attribute in WITH_KERNELS else original, attribute)
    assert getattr(ops, name) is (mirror if inspect.ismodule(getattr(torchvision.ops, name)) else vars(mirror)[name])


def test_a_drop_in_that_hides_its_module_still_pickles():
    assert pickle.loads(pickle.dumps(ops.boxes.box_iou)) is ops.box_iou
