"""timm's classifiers as backbones.

They differ in layout, in the sizes that they take and in which layers feed which map, and declare little of it. So each
is run once on blank images, and what that shows is kept for the rest of the process.
"""

from __future__ import annotations

import difflib
import logging
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor, nn

from tridet.models.backbones.backbone import Backbone, BuildOptions
from tridet.models.backbones.vit import vit_backbone
from tridet.runtime.torch_internals import BATCH_NORMS

PREFIX = "timm/"
_STRIDES = (2, 4, 8, 16, 32)  # at which the stem and each of four stages end
_NEEDED = (8, 16, 32)
_TRIAL_SIZES = ((96, 160), (128, 64))  # no side of a map equals another, so its layout shows in its shape
_SMALLEST = 32
_VIT_MODULES = ("vision_transformer", "deit")  # where timm defines its plain ViTs
_STEM_NAMES = ("stem", "patch_embed")  # for a model that has no map at stride 2


class TimmBody(nn.Module):
    """Some of the maps of timm's `net`, as a dict of [B, C, H, W]. Fused layers stand in for none of its modules."""

    def __init__(self, net: nn.Module, outputs: Sequence[int], channels_last: bool, frozen_norm: bool) -> None:
        super().__init__()
        self.net = net
        self.outputs = tuple(outputs)
        self.channels_last = channels_last
        self.frozen_norm = frozen_norm
        for norm in self._frozen_norms():
            norm.requires_grad_(False)
        self._caching = [part for part in net.modules() if hasattr(part, "attention_bias_cache")]
        self.train()

    def _frozen_norms(self) -> list[nn.Module]:
        """They are kept in evaluation mode, and not replaced, since timm's also hold activations and hooks."""
        return [part for part in self.net.modules() if self.frozen_norm and isinstance(part, BATCH_NORMS)]

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        for norm in self._frozen_norms():
            norm.eval()
        return self

    def forward(self, images: Tensor) -> dict[str, Tensor]:
        for part in self._caching:  # timm empties these in training, but an EMA's weights change without it
            part.attention_bias_cache = {}  # type: ignore[assignment]
        maps = self.net(images)
        return {
            str(level): maps[output].permute(0, 3, 1, 2) if self.channels_last else maps[output]
            for level, output in enumerate(self.outputs)
        }


def _download(name: str, options: Mapping[str, Any]) -> dict[str, Tensor]:
    """The pretrained weights, under the classifier's names."""
    otherwise = "Give the path of its weights file as the pretrained backbone, or train from scratch"
    if not _import_timm().get_pretrained_cfg(name).has_weights:
        raise ValueError(f"timm has no pretrained weights for {name}. {otherwise}")
    logger = logging.getLogger("timm.models._builder")
    logger.addFilter(_is_not_about_the_head)
    try:
        with torch.random.fork_rng([]), torch.device("cpu"):
            net = _create(name, {**options, "pretrained": True})
    except Exception as error:  # the errors of timm, of the hub's client and of whichever HTTP library that uses
        cause = type(error).__name__
        raise OSError(f"could not download the backbone {PREFIX}{name} ({cause}). {otherwise}") from error
    finally:
        logger.removeFilter(_is_not_about_the_head)
    return {_classifier_key(key): value for key, value in net.state_dict(prefix="net.").items()}


def _is_not_about_the_head(record: logging.LogRecord) -> bool:
    """timm warns that the classifier's weights are left over, which is as it should be."""
    return not record.getMessage().startswith("Unexpected keys")


def _classifier_key(key: str) -> str:
    """A key of `TimmBody`, without the names of its own and timm's wrappers."""
    return key.removeprefix("net.").removeprefix("body.").removeprefix("model.")


def examine(name: str) -> Backbone:
    """Run timm's model of this name, or refuse it with the cause. This downloads nothing and draws no random number."""
    timm = _import_timm()
    if not timm.is_model(name):
        close = difflib.get_close_matches(name.partition(".")[0], timm.list_models(), 3)
        advice = f"try {', '.join(PREFIX + other for other in close)}" if close else "see timm.list_models()"
        raise ValueError(f"timm {timm.__version__} has no model {name!r}; {advice}")
    try:
        published = timm.get_pretrained_cfg(name)
    except RuntimeError:
        tagged = timm.list_pretrained(name.partition(".")[0] + ".*")
        raise ValueError(f"timm has no weights {name!r}; it has {', '.join(tagged) or 'none for that model'}") from None
    with (
        torch.random.fork_rng([]),
        torch.device("cpu"),
        torch.autocast("cpu", enabled=False),
        torch.inference_mode(False),
        torch.enable_grad(),
    ):
        return _examine_vit(name, published) or _examine(name, published)


def plain_vit(name: str, width: int, **declared: Any) -> Backbone:
    """The backbone on timm's ViT of this name, whose tokens have `width` channels. This does not import timm."""
    classifier = {"features_only": False}
    return vit_backbone(partial(_create, name, classifier), width, partial(_download, name, classifier), **declared)


def _examine_vit(name: str, published: Any) -> Backbone | None:
    """The backbone, if the model is a `VisionTransformer` on square patches with a learned position embedding."""
    timm = _import_timm()
    if not timm.models.is_model_in_modules(name, _VIT_MODULES):
        return None
    with torch.device("meta"):
        net = timm.create_model(name)
    is_plain = type(net) is timm.models.VisionTransformer and type(net.patch_embed) is timm.layers.PatchEmbed
    if not (is_plain and net.pos_embed is not None and isinstance(net.patch_embed.norm, nn.Identity)):
        return None
    return plain_vit(name, net.embed_dim, mean=tuple(published.mean), std=tuple(published.std))


def _examine(name: str, published: Any) -> Backbone:
    net, options = _with_every_stride(name, published.fixed_input_size)
    net.eval()
    declared = list(zip(net.feature_info.reduction(), net.feature_info.channels()))
    try:
        trials = [_run(net, size) for size in _TRIAL_SIZES]
    except Exception as error:  # whatever the model's own checks raise
        cause = "is made for one image size" if published.fixed_input_size else "fails on some image sizes"
        raise ValueError(f"{PREFIX}{name} {cause}, and a detector takes any ({_brief(error)})") from error

    def fits(output: int, channels_last: bool) -> bool:
        stride, channels = declared[output]
        shapes = [maps[output].movedim(-1, 1).shape if channels_last else maps[output].shape for maps in trials]
        return shapes == [(1, channels, height // stride, width // stride) for height, width in _TRIAL_SIZES]

    channels_last = fits(-1, channels_last=True)
    outputs: list[int] = []  # the places, among the model's results, of the maps that a pyramid can use
    for output, (stride, _) in reversed(list(enumerate(declared))):
        if stride < 4:
            break
        if fits(output, channels_last):
            outputs.insert(0, output)
        elif stride in _NEEDED:
            raise ValueError(
                f"the maps of {PREFIX}{name} do not cover the image cell by cell, as with unpadded convolutions: at "
                f"stride {stride} it gives {list(trials[0][output].shape)} for {list(_TRIAL_SIZES[0])} pixels"
            )
    feeding = [_feeding(net, level) for level in trials[0]]
    stages = _stages(net, {stride: names for (stride, _), names in zip(declared, feeding)})

    def build(build_options: BuildOptions, maps: Sequence[int]) -> nn.Module:
        fresh = _create(name, options)
        chosen = [outputs[index] for index in maps]
        # DistributedDataParallel would wait for the gradient of a parameter that feeds no map.
        trained = frozenset().union(*(feeding[output] for output in chosen)) - stages[build_options.frozen_stages]
        for key, parameter in fresh.named_parameters():
            parameter.requires_grad_(key in trained)
        return TimmBody(fresh, chosen, channels_last, build_options.frozen_norm)

    return Backbone(
        build=build,
        strides=tuple(declared[output][0] for output in outputs),
        channels=tuple(declared[output][1] for output in outputs),
        weights=partial(_download, name, options),
        classifier_key=_classifier_key,
        smallest_side=_SMALLEST if _takes(net, (_SMALLEST, _SMALLEST)) else min(map(min, _TRIAL_SIZES)),
        mean=tuple(published.mean),
        std=tuple(published.std),
        takes_norm_eps=False,
    )


def _with_every_stride(name: str, fixed_size: bool) -> tuple[Any, dict[str, Any]]:
    """The model that gives the last map of each stride, and the options that make it."""
    options: dict[str, Any] = {}
    try:
        net = _create(name, options)
        strides = [info["reduction"] for info in net.feature_info.info]
    except (AssertionError, AttributeError, IndexError, RuntimeError, TypeError) as error:
        raise ValueError(f"{PREFIX}{name} gives no feature maps ({_brief(error)})") from error
    if not set(_NEEDED) <= set(strides):
        raise ValueError(
            f"a pyramid needs maps at strides 8, 16 and 32, and {PREFIX}{name} has them only at "
            f"{', '.join(map(str, dict.fromkeys(strides)))}"
        )
    last = {stride: index for index, stride in enumerate(strides) if stride in _STRIDES}
    options["out_indices"] = tuple(last.values())
    if fixed_size:
        try:  # Swin, for one, can pad each input to whole windows
            return _create(name, options | {"strict_img_size": False}), options | {"strict_img_size": False}
        except TypeError:
            pass
    return net if options["out_indices"] == tuple(net.feature_info.out_indices) else _create(name, options), options


def _run(net: nn.Module, size: tuple[int, int]) -> list[Tensor]:
    """In the layout that a detector gives its backbone."""
    return net(torch.zeros(1, 3, *size).contiguous(memory_format=torch.channels_last))


def _takes(net: nn.Module, size: tuple[int, int]) -> bool:
    try:
        _run(net, size)
    except (AssertionError, RuntimeError, ValueError):
        return False
    return True


def _feeding(net: nn.Module, level: Tensor) -> frozenset[str]:
    """The names of the parameters in this map's autograd graph."""
    seen = set()
    pending = [level.grad_fn]
    while pending:
        node = pending.pop()
        if node is not None and node not in seen:
            seen.add(node)
            pending += [source for source, _ in node.next_functions]
    leaves = {node.variable for node in seen if hasattr(node, "variable")}
    return frozenset(name for name, parameter in net.named_parameters() if parameter in leaves)


def _stages(net: nn.Module, feeding: Mapping[int, frozenset[str]]) -> tuple[frozenset[str], ...]:
    """Freezing n stages freezes what feeds the map of stride 2^n, as it does in a ResNet."""
    stem = frozenset(name for name, _ in net.named_parameters() if _classifier_key(name).startswith(_STEM_NAMES))
    stages: list[frozenset[str]] = [frozenset()]
    for stride in _STRIDES:
        names = feeding.get(stride, stem)
        is_stage = names <= feeding[32]  # not so in HRNet, whose maps are the ends of parallel branches
        stages.append(stages[-1] | names if is_stage else stages[-1])
    return tuple(stages)


def _create(name: str, options: Mapping[str, Any]) -> Any:
    return _import_timm().create_model(name, **{"features_only": True, **options})


def _import_timm() -> Any:
    try:
        import timm
    except ImportError as error:
        raise ImportError(f"a backbone named {PREFIX}... needs timm: pip install 'tridet[timm]'") from error
    return timm


def _brief(error: Exception) -> str:
    return " ".join(str(error).split())[:120] or type(error).__name__
