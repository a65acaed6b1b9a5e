"""timm's plain vision transformers as backbones, against the same models as timm runs them. Nothing is downloaded."""

import pytest
import timm
import torch
import torch.nn.functional as F
from safetensors.torch import save_file
from timm.layers import resample_patch_embed
from torch import nn

from tests.support import stock, toy
from tests.support.compare import losses_and_gradients
from tridet import Batch, backend, models
from tridet.exporting import writing as exporting
from tridet.models.backbones import cpu_attention, vit_neck
from tridet.models.backbones.vit import ViTBody

TINY = "timm/test_vit"  # six blocks of 64 channels
KINDS = {
    "class token": {},
    "DINOv2": {"reg_tokens": 4, "no_embed_class": True, "init_values": 0.5, "patch_size": 14},
    "placed registers": {"reg_tokens": 2},
    "CLIP": {"pre_norm": True, "patch_size": 32},
    "SigLIP": {"class_token": False, "global_pool": "avg", "patch_size": 8},
}


def transformer(patch_size=16, depth=4, **options):
    net = timm.models.VisionTransformer(4 * patch_size, patch_size, embed_dim=16, depth=depth, num_heads=2, **options)
    for parameter in net.parameters():
        nn.init.normal_(parameter, std=0.2)
    return net


def detector(family="fcos_tiny", **options):
    return toy.model(family, stock.CLASSES, backbone=TINY, **options)


@pytest.mark.parametrize("kind", KINDS)
@torch.no_grad()
def test_the_body_gives_the_tokens_of_timms_model_with_patches_of_16(kind):
    net = transformer(**KINDS[kind])
    weights = net.state_dict()
    weights["patch_embed.proj.weight"] = resample_patch_embed(weights["patch_embed.proj.weight"], [16, 16])
    resampled = transformer(**KINDS[kind] | {"patch_size": 16})
    resampled.load_state_dict(weights)
    images = torch.randn(2, 3, 64, 64)
    maps = resampled.forward_intermediates(images, intermediates_only=True)
    expected = torch.cat([F.layer_norm(level.movedim(1, -1), [16]).movedim(-1, 1) for level in maps], dim=1)
    torch.testing.assert_close(ViTBody(net, 0)(images), expected, rtol=1e-3, atol=1e-3)


@torch.no_grad()
def test_positions_are_stretched_over_a_larger_image_as_in_timm():
    """timm antialiases, and so uses another cubic. Swapped axes would differ by over 1."""
    net = transformer(dynamic_img_size=True)
    images = torch.zeros(1, 3, 96, 160)
    expected = F.layer_norm(net.forward_intermediates(images, 1, intermediates_only=True)[0].movedim(1, -1), [16])
    assert (ViTBody(net, 0)(images)[:, -16:].movedim(1, -1) - expected).abs().mean() < 0.05


@pytest.mark.parametrize("kind", KINDS)
@torch.no_grad()
def test_under_autocast_the_residual_stream_is_float32_as_in_timm(kind):
    net = transformer(**KINDS[kind])
    net.pos_embed.mul_(1e6)  # beyond float16
    with torch.autocast("cpu", torch.float16):
        tokens = ViTBody(net, 0)(torch.zeros(1, 3, 32, 32))
    assert tokens.dtype == torch.float16
    assert tokens.isfinite().all()


@pytest.mark.parametrize(("stages", "first_block"), [(0, 0), (1, 0), (2, 2), (3, 4), (4, 6), (5, 8)])
def test_a_stage_is_a_quarter_of_the_blocks(stages, first_block):
    body = ViTBody(transformer(depth=8), stages)
    trained = {".".join(name.split(".")[:2]) for name, value in body.named_parameters() if value.requires_grad}
    embedding = set() if stages else {"cls_token", "patch_embed.proj"}
    assert trained == embedding | {f"blocks.{block}" for block in range(first_block, 8)}


@pytest.mark.parametrize(
    ("family", "options"), [("fcos_tiny", {}), ("fcos_tiny", {"single_level": 16}), ("faster_rcnn_tiny", {})], ids=str
)
def test_both_families_train_and_detect_at_any_size(family, options, device):
    model = detector(family, **options).to(device, memory_format=torch.channels_last)
    losses, gradients = losses_and_gradients(model, Batch.from_lists(*stock.batch(device)))
    assert all(loss.isfinite() for loss in losses.values())
    assert all(gradient is not None for gradient in gradients.values())
    maps, size = model.features(Batch.from_lists([torch.rand(3, 1, 130, device=device)]))
    assert [level.shape[3] for level in maps] == [-(-size[1] // stride) for stride in model.config.strides]
    assert {*model.backbone.neck.parameters()} & {*model.hidden_weights()}


@pytest.mark.slow
def test_the_neck_on_the_kernels_equals_pytorchs_ops(kernels, device):
    """Its convolutions have no bias, and its norms' groups have 12 and 24 channels."""
    neck = stock.unsettle(detector().backbone.neck).to(device)
    inputs = torch.randn(1, 256, 2, 4, device=device), torch.randn(1, 3, 32, 64, device=device)
    results = []
    for name in ("triton", "torch"):
        with backend(name):
            maps = list(neck(*inputs).values())
            results.append([*maps, *torch.autograd.grad(sum(level.sin().sum() for level in maps), neck.parameters())])
    torch.testing.assert_close(*results, rtol=1e-3, atol=1e-3)


def test_the_maps_stay_channels_last_where_a_pixel_shuffle_does_not(monkeypatch):
    shuffle = F.pixel_shuffle
    monkeypatch.setattr(F, "pixel_shuffle", lambda *arguments: shuffle(*arguments).contiguous())
    inputs = [torch.randn(2, 8, 4, 4), torch.randn(2, 3, 64, 64)]
    maps = vit_neck.ViTNeck(8, finest_stride=8)(*(x.to(memory_format=torch.channels_last) for x in inputs))
    assert all(level.is_contiguous(memory_format=torch.channels_last) for level in maps.values())


def test_images_must_be_padded_to_whole_patches():
    with pytest.raises(ValueError, match="size_multiple must be a multiple of 16"):
        detector(size_multiple=8)
    _, size = detector(size_multiple=16).features(Batch.from_lists([torch.rand(3, 9, 33)], size=(9, 33)))
    assert size == (16, 48)


def test_a_classifiers_file_loads_whole(tmp_path):
    weights = timm.create_model("test_vit").state_dict()
    save_file(weights, tmp_path / "vit.safetensors")
    model = detector()
    models.load_backbone(model, tmp_path / "vit.safetensors")
    used = {key: value for key, value in weights.items() if not key.startswith(("norm.", "head."))}
    torch.testing.assert_close(dict(model.backbone.body.state_dict()), used, rtol=0, atol=0)


def test_the_default_backbone_declares_what_timm_does():
    declared = models.configure("fcos_dinov2", 1)
    examined = declared.with_options({"backbone": "timm/vit_small_patch14_reg4_dinov2.lvd142m"})
    assert (declared.image_mean, declared.image_std) == (examined.image_mean, examined.image_std)


def test_attention_by_heads_equals_pytorchs_and_leaves_options_to_it(monkeypatch):
    inputs = [torch.randn(2, 3, 9, 8, dtype=torch.float64, requires_grad=True) for _ in range(3)]
    for options in ({}, {"attn_mask": None, "dropout_p": 0.0}, {"is_causal": True}, {"attn_mask": torch.eye(9) > 0}):
        expected = F.scaled_dot_product_attention(*inputs, **options)
        with cpu_attention.fastest_attention(torch.empty(2, 24, 3, 3, dtype=torch.bfloat16)):
            actual = F.scaled_dot_product_attention(*inputs, **options)
        torch.testing.assert_close(actual, expected)
        torch.testing.assert_close(*(torch.autograd.grad(out.square().sum(), inputs) for out in (actual, expected)))

    calls = []
    monkeypatch.setattr(cpu_attention, "_attention_by_heads", lambda *parts: calls.append(1) or parts[2])
    with torch.autocast("cpu", torch.bfloat16):
        ViTBody(transformer(), 0)(torch.zeros(1, 3, 32, 32))
    assert len(calls) == 4


@pytest.mark.slow
def test_export_for_any_size(tmp_path):
    """`export` compares the file's detections with the model's, on a wide, a tall and a square image."""
    pytest.importorskip("onnxscript")
    shape = (1, 64, 96) if torch.__version__ < exporting.ANY_SIZE_NEEDS else None
    model = detector(min_size=64, max_size=128, single_level=8)
    nn.init.normal_(model.head.classification_head.cls_logits.weight, std=0.1)
    assert models.export(model, tmp_path / "model.onnx", fixed_shape=shape, score_threshold=0.0) > 0
