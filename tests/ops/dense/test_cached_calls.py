"""`fcos_loss` remembers its checks and its kernels' binaries. Neither may outlive a change in the arguments."""

import itertools

import pytest
import torch

from tests.support.compiling import check_launch_caches
from tridet import ops
from tridet.diagnostics.workload import Setting

STRIDES = [8, 16]


def heads(setting):
    return [setting.maps(channels, STRIDES) for channels in (3, 4, 1)]


def unaligned(level):
    return level.new_empty(level.numel() + 1)[1:].view(level.shape).detach().requires_grad_()


def test_launches_share_a_binary_only_if_triton_would_compile_them_alike(kernels, device, monkeypatch):
    variants = check_launch_caches(monkeypatch)
    changes = [
        lambda maps: maps,
        lambda maps: [maps[0], unaligned(maps[1])],
        lambda maps: [level.detach() for level in maps],
        lambda maps: [level.half() for level in maps],
        lambda maps: [level.contiguous(memory_format=torch.channels_last) for level in maps],
    ]
    configs = ops.FCOSConfig(), ops.FCOSConfig.torchvision(), ops.FCOSConfig(focal_gamma=1.5)
    setting = Setting(device)
    for change, changed, config, count in itertools.product(changes, range(3), configs, (2, 3)):
        outputs = [change(maps) if index == changed else maps for index, maps in enumerate(heads(setting))]
        losses = ops.fcos_loss(*outputs[:2], outputs[2] if count == 3 else None, setting.targets(3), STRIDES, config)
        torch.stack(list(losses.values())).mul(2).sum().backward()
    assert len(variants) > 20


def test_a_good_call_does_not_excuse_a_bad_one(device):
    setting = Setting(device)
    logits, distances, centerness = heads(setting)
    rest = setting.targets(3), STRIDES, ops.FCOSConfig()
    ops.fcos_loss(logits, distances, centerness, *rest)
    with pytest.raises(ValueError, match=r"distances\[1\] must be"):
        ops.fcos_loss(logits, [distances[0], distances[1][:, :3]], centerness, *rest)
    with pytest.raises(ValueError, match="float16"):
        ops.fcos_loss(logits, [distances[0], distances[1].half()], centerness, *rest)
    with pytest.raises(TypeError, match=r"distances\[1\] must be a tensor"):
        ops.fcos_loss(logits, [distances[0], None], centerness, *rest)


@pytest.mark.parametrize("form", [lambda strides: strides, list], ids=["tensor", "scalars"])
def test_strides_in_tensors_are_read_at_every_call(form, device):
    setting = Setting(device)
    arguments = *heads(setting), setting.targets(3)
    strides = torch.tensor(STRIDES)
    for _ in range(2):
        losses = ops.fcos_loss(*arguments, form(strides), ops.FCOSConfig())
        torch.testing.assert_close(losses, ops.fcos_loss(*arguments, strides.tolist(), ops.FCOSConfig()))
        strides //= 2
