"""A PyTorch that lacks a private name is slower, and never broken."""

import copy
import importlib.util
import operator
import re
import sys

import pytest
import torch
import torchvision
from torch import nn
from torch.autograd import forward_ad

from tests.support.processes import ROOT
from tridet import fusion, ops
from tridet.runtime import torch_internals
from tridet.runtime.nested import map_tensors, tensors_in

PRIVATE_NAMES = [
    "_C._len_torch_dispatch_stack",
    "_C._get_tracing_state",
    "_C._are_functorch_transforms_active",
    "_C._autograd._top_saved_tensors_default_hooks",
    "_C._ExcludeDispatchKeyGuard",
    "_C.DispatchKeySet",
    "utils._python_dispatch._get_current_dispatch_mode_stack",
    "utils._python_dispatch.TorchDispatchMode.is_infra_mode",
    "autograd._profiler_enabled",
    "autograd.forward_ad._current_level",
    "nn.modules.module._global_forward_hooks",
    "nn.modules.batchnorm._BatchNorm",
    "_check",
    "_C._current_graph_task_id",
    "_C._dynamo.guards.dict_version",
    "_C._swap_tensor_impl",
    "_foreach_copy_",
    "_foreach_div",
    "_foreach_mul",
    "_foreach_lerp",
    "_foreach_lerp_",
    "_foreach_mul_",
]


def imported_without(*paths):
    """A second copy of `torch_internals`, imported while PyTorch lacks these names."""
    module = importlib.util.module_from_spec(torch_internals.__spec__)
    with pytest.MonkeyPatch.context() as patch:
        for path in paths:
            owner, _, name = path.rpartition(".")
            patch.delattr(operator.attrgetter(owner)(torch) if owner else torch, name)
        torch_internals.__spec__.loader.exec_module(module)
    return module


@pytest.fixture(scope="module")
def fallbacks():
    return imported_without(*PRIVATE_NAMES)


@pytest.fixture(params=[*PRIVATE_NAMES[:5], "all"])
def hidden(request, monkeypatch):
    """Every module of tridet uses the fallback for one private name, or for all of them."""
    replacement = imported_without(*PRIVATE_NAMES if request.param == "all" else [request.param])
    originals = dict(vars(torch_internals))
    for module in [module for name, module in sys.modules.items() if name.startswith("tridet.")]:
        for name, original in originals.items():
            if not name.startswith("__") and vars(module).get(name, module) is original:
                monkeypatch.setattr(module, name, getattr(replacement, name))


def test_no_other_source_file_uses_a_private_name():
    private = re.compile(
        r"\btorch(\.\w+)*(\.| import )_[a-zA-Z]|torch.cuda, ._|forward_ad\._|\baten\._"
        r"|(?<!self)\._(version|modules|parameters|buffers|\w+_hooks)\b"
        r"|create_binder|packed_metadata|triton\.(knobs|runtime)"
    )
    files = [*(ROOT / "tridet").rglob("*.py"), *(ROOT / "kernels").rglob("*.py")]
    users = [str(file.relative_to(ROOT)) for file in files if private.search(file.read_text(encoding="utf-8"))]
    assert users
    assert [file for file in users if "_internals" not in file] == []


def test_an_op_and_its_gradients_are_right(hidden, backend, device):
    boxes = torch.tensor([[0.0, 0, 4, 4], [1, 2, 5, 7]], device=device, requires_grad=True)
    others = boxes.detach().flip(0) + 0.5

    def derivatives(box_iou):
        def total(boxes):
            return box_iou(boxes, others).sum()

        with forward_ad.dual_level():
            tangent = forward_ad.unpack_dual(total(forward_ad.make_dual(boxes.detach(), others))).tangent
        return total(boxes), torch.autograd.grad(total(boxes), boxes), torch.func.grad(total)(boxes), tangent

    torch.testing.assert_close(derivatives(ops.box_iou), derivatives(torchvision.ops.box_iou))


def test_a_fused_network_is_right(hidden, kernels, device):
    stock = nn.Sequential(nn.Conv2d(3, 4, 3), nn.ReLU()).to(device)
    fused = copy.deepcopy(stock)
    fusion.fuse(fused)
    image = torch.randn(1, 3, 5, 5, device=device, requires_grad=True)
    outputs = fused(image), stock(image)
    torch.testing.assert_close(*outputs)
    torch.testing.assert_close(*(torch.autograd.grad(output.sum(), image) for output in outputs))


def test_the_public_probes_see_transforms_and_only_those(fallbacks):
    seen = [fallbacks.is_transformed()]
    torch.func.vmap(lambda x: seen.append(fallbacks.is_transformed()) or x)(torch.ones(2))
    with forward_ad.dual_level():
        seen.append(fallbacks.is_transformed())
    assert seen == [False, True, True]


def test_unknown_hook_dicts_count_as_hooks(fallbacks):
    module = nn.Sequential(nn.ReLU())
    assert (torch_internals.has_hooks(module), fallbacks.has_hooks(module)) == (False, True)
    assert fallbacks.child_modules(module) == torch_internals.child_modules(module)


@pytest.mark.parametrize("name", ["foreach_div", "foreach_mul_", "foreach_lerp", "foreach_lerp_"])
def test_a_loop_equals_foreach(name, fallbacks):
    tensors = [torch.randn(3), torch.randn(2, 2)]
    operands = ([torch.randn(3), torch.randn(2, 2)], 0.25) if "lerp" in name else (torch.tensor(0.5),)
    outcomes = []
    for module in (fallbacks, torch_internals):
        copies = copy.deepcopy(tensors)
        results = getattr(module, name)(copies, *operands)
        outcomes.append(copies if name.endswith("_") else list(results))
    torch.testing.assert_close(*outcomes)


def test_batch_norms_are_known_by_their_public_classes(fallbacks):
    modules = [nn.BatchNorm1d(1), nn.BatchNorm2d(1), nn.SyncBatchNorm(1), nn.InstanceNorm2d(1)]
    for kinds in (fallbacks.BATCH_NORMS, torch_internals.BATCH_NORMS):
        assert [isinstance(module, kinds) for module in modules] == [True, True, True, False]


def test_a_false_assumption_raises(fallbacks):
    fallbacks.assume(True)
    with pytest.raises(RuntimeError):
        fallbacks.assume(False)


def test_an_unknown_version_never_equals_another(monkeypatch):
    tensor = torch.zeros(1)
    assert torch_internals.version_of(tensor) == torch_internals.version_of(tensor)
    monkeypatch.setattr(torch_internals, "_counts_versions", False)
    assert torch_internals.version_of(tensor) != torch_internals.version_of(tensor)


def test_the_public_recompile_limit_is_dynamos(monkeypatch):
    monkeypatch.setattr(torch_internals, "_private", lambda path, fallback: fallback)
    with torch_internals.recompile_limit(77):
        assert torch._dynamo.config.recompile_limit == 77


def test_nested_tensors_are_found_and_replaced_as_pytree_does():
    nest = {"a": [torch.ones(1), None], "b": ops.Samples(*torch.arange(len(ops.Samples._fields))), "c": (3, "text")}
    pytree = torch.utils._pytree
    assert tensors_in(nest) == [leaf for leaf in pytree.tree_leaves(nest) if isinstance(leaf, torch.Tensor)]
    mapped = map_tensors(torch.Tensor.item, nest)
    assert mapped == pytree.tree_map_only(torch.Tensor, torch.Tensor.item, nest)
    assert type(mapped["b"]) is ops.Samples
