"""`accelerate` on transformers' detectors, beside the stock models. They are tiny and random; nothing is downloaded."""

import copy
import functools
import pickle
import subprocess
import sys
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
from torch import nn

import tridet
from bench.harness import detr
from bench.harness.cost import count
from tests.support.processes import ENVIRONMENT, ROOT
from tridet.diagnostics.agreement import assert_agree
from tridet.patch import report
from tridet.runtime.graphs import EAGER_CALLS
from tridet.runtime.nested import map_tensors, tensors_in

pytestmark = pytest.mark.filterwarnings("error:tridet")
SIZE = (64, 128)
WITH_LEARNT_SCALES = detr.narrow_settings("d_fine")["backbone_config"] | {"use_learnable_affine_block": True}


def randomised(family, **changes):
    """As they start, offsets lie exactly on cells, where a sample has no derivative, and some layers are all zeros."""
    pytest.importorskip("transformers")
    torch.manual_seed(0)
    model = detr.detector(family, **detr.narrow_settings(family) | changes)
    with torch.no_grad():
        for name, tensor in (*model.named_parameters(), *model.named_buffers()):
            if tensor.is_floating_point() and tensor.numel() > 1 and "points_scale" not in name:
                tensor.add_(0.2 * torch.rand_like(tensor) if name.endswith("var") else 0.1 * torch.randn_like(tensor))
            if tensor.dim() == 4:  # or else the maps hardly vary, and the next live norm magnifies their rounding
                nn.init.kaiming_normal_(tensor)
    return model


@functools.cache
def _shared_pair(family):
    stock = randomised(family)
    with tridet.backend("torch"):
        return stock, tridet.accelerate(copy.deepcopy(stock))


def pair(family, **changes):
    """A stock model, and an accelerated copy of it."""
    if not changes:
        return copy.deepcopy(_shared_pair(family))
    stock = randomised(family, **changes)
    return stock, tridet.accelerate(copy.deepcopy(stock))


def batch_of(*counts, device="cpu"):
    return detr.labelled_batch(counts, SIZE, classes=3, device=device)


def step(model, batch):
    """The outputs, and the gradients by name. The same seed gives the same dropout and denoising noise."""
    torch.manual_seed(1)
    model.zero_grad()
    outputs = model(**batch)
    outputs.loss.backward()
    return outputs, {name: x.grad for name, x in model.named_parameters() if x.grad is not None and x.grad.any()}


def assert_same_step(stock, fast, batch):
    (expected, expected_gradients), (actual, gradients) = step(stock, batch), step(fast, batch)
    assert list(actual.loss_dict) == list(expected.loss_dict)
    assert_agree(*[torch.stack([x.loss, *x.loss_dict.values()]) for x in (actual, expected)], tolerance=1e-4)
    assert [x.requires_grad for x in actual.loss_dict.values()] == [
        x.requires_grad for x in expected.loss_dict.values()
    ]
    ours, theirs = ([x.logits, x.pred_boxes, x.auxiliary_outputs] for x in (actual, expected))
    assert map_tensors(torch.Tensor.size, ours) == map_tensors(torch.Tensor.size, theirs)
    for tensors in zip(tensors_in(ours), tensors_in(theirs)):
        assert_agree(*tensors, tolerance=1e-3)
    scale = torch.cat([x.flatten() for x in expected_gradients.values()]).norm()
    for name in gradients.keys() | expected_gradients.keys():
        ours, theirs = (x.get(name, torch.zeros(())) for x in (gradients, expected_gradients))
        assert (ours - theirs).norm() <= 2e-3 * theirs.norm() + 1e-6 * scale, name


@pytest.mark.parametrize("family", detr.FAMILIES)
def test_losses_outputs_and_gradients_are_the_librarys(family):
    """One image is empty, and one has more boxes than queries."""
    stock, fast = pair(family)
    assert not report(fast).left_alone
    assert_same_step(stock, fast, batch_of(2, 0, 7))


@pytest.mark.slow
@pytest.mark.parametrize("family", detr.FAMILIES)
def test_evaluation_and_a_batch_without_boxes(family):
    stock, fast = pair(family)
    assert_same_step(stock, fast, batch_of(0, 0))
    assert_same_step(stock.eval(), fast.eval(), batch_of(1, 3))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("detr", {"auxiliary_loss": False, "eos_coefficient": 0.3, "class_cost": 3}),
        ("deformable_detr", {"two_stage": True, "with_box_refine": True, "two_stage_num_proposals": 6}),
        ("rt_detr", {"auxiliary_loss": False, "use_focal_loss": False, "focal_loss_gamma": 1.5}),
        ("d_fine", {"decoder_n_points": [1, 3, 2], "reg_scale": 8.0, "max_num_bins": 16}),
        ("d_fine", {"auxiliary_loss": False, "backbone_config": WITH_LEARNT_SCALES}),
        ("rt_detr", {"freeze_backbone_batch_norms": False, "dropout": 0.1}),
    ],
)
def test_other_settings(family, changes):
    assert_same_step(*pair(family, **changes), batch_of(2, 1))


@pytest.mark.slow
@pytest.mark.parametrize("family", ["rt_detr", "d_fine"])
def test_on_the_kernels(family, device):
    stock, fast = pair(family, decoder_layers=2, decoder_n_points=1, decoder_attention_heads=1)
    with tridet.backend("triton"):
        assert_same_step(stock.to(device), fast.to(device), batch_of(2, 1, device=device))


@pytest.mark.parametrize("family", ["detr", "deformable_detr", "rt_detr", "d_fine", "rf_detr"])
def test_matching_and_losses_take_few_launches_and_no_sync(family, device):
    _, fast = pair(family)
    call = detr.loss_alone(fast.to(device), batch_of(*[2] * 8, device=device))
    with tridet.backend("triton"):
        cost = count(call)
    assert cost.syncs == 0
    assert cost.launches <= (30 if family == "d_fine" else 20), cost.by_name


def test_detr_takes_the_label_of_no_object_as_the_library_does(backend, device):
    """A dataset whose labels start at 1 has it."""
    stock, fast = (model.to(device) for model in pair("detr"))
    batch = batch_of(2, 1, device=device)
    batch["labels"][0]["class_labels"][1] = stock.config.num_labels
    with tridet.backend("torch"):  # for the network
        calls = [detr.loss_alone(model.eval(), batch) for model in (fast, stock)]
    ours, theirs = (call() for call in calls)
    for tensors in zip(ours, theirs, strict=True):
        if tensors[1] is not None:
            assert_agree(*tensors, tolerance=1e-3)


def test_the_comparisons_ignore_a_forced_backend_and_the_default_device(monkeypatch):
    model = randomised("rt_detr")
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)  # as beside a GPU, no kernel takes a tensor on the CPU
    with tridet.backend("triton"), torch.device("meta"):
        tridet.accelerate(model)
    assert not report(model).left_alone


def test_a_group_of_one_rank_is_used_only_once_the_device_is_known():
    """NCCL refuses tensors on the CPU, where the losses are otherwise compared."""
    stock = randomised("rf_detr")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        with patch("torch.distributed.all_reduce", side_effect=RuntimeError("no backend for the CPU")):
            fast = tridet.accelerate(copy.deepcopy(stock))
        assert_same_step(stock, fast, batch_of(2, 1))
        assert fast.loss_function.fused is not None
    finally:
        dist.destroy_process_group()


def test_the_report_is_true():
    stock, fast = pair("rt_detr")
    parts = ["loss_function", "deformable attention", "model.backbone"]
    assert (report(fast).accelerated, list(report(stock).left_alone)) == (parts, parts)
    calls = []
    stage = fast.model.backbone.model.encoder.stages[1]
    step(fast, batch_of(1, 1))
    stage.layers[0].layer[0].normalization.register_forward_hook(lambda *_: calls.append(1))
    step(fast, batch_of(1, 1))
    fused, total, _ = report(fast).convolutions["model.backbone"]
    assert calls == [1]
    assert total - fused == sum(isinstance(module, nn.Conv2d) for module in stage.modules())


def test_replaced_buffers_are_noticed():
    stock, fast = pair("rt_detr")
    batch = batch_of(1, 1)
    step(fast, batch)
    for model in (stock, fast):
        norm = model.model.backbone.model.encoder.stages[0].layers[0].layer[0].normalization
        norm.bias = norm.bias + 1
    assert_same_step(stock, fast, batch)


def test_a_changed_setting_is_followed():
    stock, fast = pair("detr")
    stock.config.giou_loss_coefficient = fast.config.giou_loss_coefficient = 7
    assert_same_step(stock, fast, batch_of(2, 1))


def test_a_loss_that_differs_is_declined(monkeypatch):
    model = randomised("rt_detr")
    library = sys.modules[model.loss_function.__module__]
    generalized = library.generalized_box_iou
    monkeypatch.setattr(library, "generalized_box_iou", lambda *boxes: generalized(*boxes).detach())
    stock = copy.deepcopy(model)
    with pytest.warns(UserWarning, match="loss_function: its losses or their gradients differ"):
        tridet.accelerate(model)
    assert model.loss_function is stock.loss_function


def test_a_custom_loss_and_discrete_sampling_are_left_alone():
    model = randomised("d_fine", decoder_method="discrete")
    model.loss_function = custom = functools.partial(model.loss_function)
    with pytest.warns(UserWarning, match="not one of transformers' losses.*its sampling is discrete"):
        tridet.accelerate(model)
    assert tridet.restore(model).loss_function is custom


@pytest.mark.slow
def test_a_segmentation_model_keeps_its_loss():
    transformers = pytest.importorskip("transformers")
    config = transformers.DetrConfig(**detr.narrow_settings("detr") | {"d_model": 128, "encoder_attention_heads": 8})
    config.backbone_config.out_indices = [1, 2, 3, 4]
    with pytest.warns(UserWarning, match="loss_function: it is ForSegmentationLoss"):
        tridet.accelerate(transformers.DetrForSegmentation(config))


def test_a_layer_that_differs_is_declined(monkeypatch):
    model = randomised("rt_detr_v2")
    attention = type(model.model.decoder.layers[0].encoder_attn)
    norm = type(model.model.backbone.model.embedder.embedder[0].normalization)
    forward = attention.forward
    monkeypatch.setattr(attention, "forward", lambda *a, **k: forward(*a, **k | {"position_embeddings": None}))

    def with_other_epsilon(self, x):
        return nn.functional.batch_norm(x, self.running_mean, self.running_var, self.weight, self.bias, eps=1e-3)

    monkeypatch.setattr(norm, "forward", with_other_epsilon)
    with pytest.warns(UserWarning, match="deformable attention: its results or their gradients differ"):
        tridet.accelerate(model)
    assert report(model).convolutions["model.backbone"].fused == 0


@pytest.mark.slow
@pytest.mark.parametrize("family", ["rt_detr", "d_fine"])
def test_graphs_give_the_same_steps(family, cuda_graphs, device, monkeypatch):
    if family == "d_fine":  # the stand-in runs the backward pass of `topk` as it captures it, and needs valid indices
        monkeypatch.setattr("tests.support.cuda_graphs._POISON", 0)
    stock, fast = (model.to(device) for model in pair(family))
    tridet.accelerate(fast, capture=True)
    for _ in range(EAGER_CALLS + 2):
        assert_same_step(stock, fast, batch_of(2, 1, device=device))
    replayed = {path: status.replayed for path, status in report(fast).replays.items()}
    assert replayed == {"model.backbone": 2, "model.encoder": 2, "model.decoder": 2}, report(fast)
    assert_same_step(stock, fast, batch_of(4, 0, device=device))  # with another number of denoising queries
    for (name, ours), theirs in zip(fast.named_buffers(), stock.buffers()):
        assert_agree(ours, theirs, tolerance=1e-3, name=name)
    assert len(fast(**batch_of(1, 1, device=device), output_hidden_states=True).decoder_hidden_states) == 4
    assert not report(tridet.accelerate(fast)).replays


def test_other_families_say_that_they_have_no_graphs():
    with pytest.warns(UserWarning, match="graphs: only RT-DETR"):
        tridet.accelerate(pair("detr")[1], capture=True)


def test_a_training_step_reads_the_device_only_to_build_the_denoising_queries(device):
    fast, batch = pair("d_fine")[1].to(device), batch_of(2, 1, device=device)
    with tridet.backend("triton"):
        cost = count(lambda: fast(**batch).loss.backward(), allow_syncs=True)
    assert (cost.syncs, cost.by_name["nonzero"]) == (1, 1)


def test_attention_weights_are_still_recorded():
    batch = batch_of(1, 1)
    stock, fast = (
        model.eval()(**batch, output_attentions=True) for model in pair("d_fine", attn_implementation="eager")
    )
    assert len(stock.cross_attentions) == 3
    for tensors in zip(fast.cross_attentions, stock.cross_attentions, strict=True):
        assert_agree(*tensors, tolerance=1e-3)


def test_saved_files_hold_no_trace_and_restore_undoes_it(tmp_path):
    stock, fast = pair("rt_detr_v2")
    for name, model in (("stock", stock), ("fast", fast)):
        model.save_pretrained(tmp_path / name)
    files = [{path.name: path.read_bytes() for path in (tmp_path / name).iterdir()} for name in ("stock", "fast")]
    assert files[0] == files[1]
    step(fast, batch_of(1, 1))
    tridet.restore(fast)
    assert [(type(x), vars(x).keys()) for x in fast.modules()] == [(type(x), vars(x).keys()) for x in stock.modules()]


def test_a_pickle_stays_accelerated_with_its_own_weights():
    stock, fast = pair("d_fine")
    batch = batch_of(1, 2)
    step(stock, batch), step(fast, batch)
    loaded = pickle.loads(pickle.dumps(fast))
    with torch.no_grad():
        for parameter in fast.parameters():
            parameter.zero_()
    assert not report(loaded).left_alone
    assert_same_step(stock, loaded, batch)


@pytest.mark.slow
def test_timms_resnet_is_fused_but_for_its_stem():
    backbone = {"model_type": "timm_backbone", "backbone": "resnet26", "out_indices": [4]}
    stock, fast = pair("detr", backbone_config=backbone)
    assert report(fast).convolutions["model.backbone"][:2] == (28, 29)
    assert_same_step(stock, fast, batch_of(2, 1))


@pytest.mark.slow
def test_trainer_logs_the_same_losses(tmp_path):
    pytest.importorskip("accelerate")
    import transformers

    batch = batch_of(1, 2, 0, 3)
    samples = list(zip(batch["pixel_values"], batch["labels"]))
    logs = []
    for model in pair("rt_detr"):
        options = {"per_device_train_batch_size": 2, "logging_steps": 1, "num_train_epochs": 1, "use_cpu": True}
        trainer = transformers.Trainer(
            model,
            transformers.TrainingArguments(tmp_path, remove_unused_columns=False, disable_tqdm=True, **options),
            lambda rows: {"pixel_values": torch.stack([row[0] for row in rows]), "labels": [row[1] for row in rows]},
            samples,
        )
        trainer.train()
        logs.append(torch.tensor([entry["loss"] for entry in trainer.state.log_history if "loss" in entry]))
    assert len(logs[0]) == 2
    assert_agree(logs[1], logs[0], tolerance=1e-3)


@pytest.mark.slow
def test_two_ranks_divide_by_what_the_library_does():
    pytest.importorskip("accelerate")
    command = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    script = ROOT / "tests" / "support" / "two_ranks_detr.py"
    run = subprocess.run([*command, script], env=ENVIRONMENT, capture_output=True, text=True, timeout=300)
    assert run.returncode == 0, run.stderr
    assert run.stdout.count("agrees") == 2 * 3
