"""Accelerating one network in place: its criterion, its `Conv` blocks, and its graphs."""

from __future__ import annotations

import contextlib
import copy
from types import SimpleNamespace

from tridet.fusion.swap import unswap_all
from tridet.patch.reporting import NOT_ACCELERATED, Report
from tridet.patch.ultralytics import blocks, graphs, rtdetr
from tridet.patch.ultralytics.graphs import Network
from tridet.patch.ultralytics.hook import Hook, heads_of, hook_of


def _hook_criterion(network: Network) -> None:
    if not heads_of(network):
        with contextlib.suppress(AttributeError):  # `report` names the setting that is missing
            network.criterion = network.init_criterion()
    for head in heads_of(network).values():
        if not hook_of(head) and (hook := Hook(head)).reason is None:
            hook.install()


def accelerate(network: Network, capture: bool) -> None:
    if rtdetr.recognises(network):
        rtdetr.accelerate(network)
    else:
        _hook_criterion(network)
    blocks.accelerate(network)
    if capture:
        graphs.accelerate(network)
    else:
        graphs.restore(network)


def restore(network: Network) -> None:
    for hook in filter(None, map(hook_of, heads_of(network).values())):
        hook.remove()
    unswap_all(network)


def is_accelerated(network: Network) -> bool:
    return any(map(hook_of, heads_of(network).values())) or bool(blocks.fast_blocks(network))


def report(network: Network, awaits_training: bool = False, capture: bool = False) -> Report:
    """If it `awaits_training`, this tells what `accelerate(network, capture)` would do then."""
    if rtdetr.recognises(network):
        outcome = rtdetr.report(network, pending=awaits_training)
    else:
        outcome = Report([], {}, {})
        _add_criterion(outcome, network, awaits_training)
    conv_blocks = blocks.plain_blocks(network) if awaits_training else blocks.fast_blocks(network)
    if conv_blocks:
        is_captured = isinstance(network, graphs.Captured) or (capture and not graphs.why_left_alone(network))
        outcome.add_convolutions("conv_blocks", blocks.coverage(conv_blocks, is_captured))
    if capture and (reason := graphs.why_left_alone(network)):
        outcome.add("graphs", reason)
    return outcome


def _add_criterion(outcome: Report, network: Network, awaits_training: bool) -> None:
    """A criterion that does not exist yet is built for the trial, and then dropped."""
    if awaits_training or not heads_of(network):
        network = copy.copy(network)
        if awaits_training and isinstance(getattr(network, "args", None), dict):  # a trainer would make it a namespace
            network.args = SimpleNamespace(**{"overlap_mask": True} | network.args)
        try:
            network.__dict__["criterion"] = network.init_criterion()  # `setattr` would add a child to the original too
        except AttributeError as error:
            outcome.add("criterion", f"it cannot be built yet, since `{error.name}` has not been set")
            return
    for path, head in heads_of(network).items():
        hook = hook_of(head)
        reason = (hook or Hook(head)).why_left_alone()
        outcome.add(path, reason if hook or awaits_training else reason or NOT_ACCELERATED)
