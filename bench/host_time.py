"""Times the host's share of a step and of each drop-in, on a Linux machine with Triton and without a GPU.

At a few images per GPU, the host sets the pace. Kernels here are launched on a GPU that does nothing, and the models
have an eighth of their channels, on two tiny images. What is left is Python, the dispatcher,
autograd and Triton's launcher. The driver, cuDNN and waits for the device are left out on both sides, so read the
ratio and not the milliseconds. With no NAME, it also writes bench/results/CPU_NAME/host_time.md.
"""

import argparse
import copy
import cProfile
import functools
import importlib
import itertools
import multiprocessing
import os
import pstats
import statistics
import tempfile
import time

import torch

import tridet
from bench import host_glue, idle_gpu, report
from bench.cases import yolo_loss
from bench.detectors import OWN_FAMILIES, on_lists, stock_model
from bench.harness import detr_host, yolo_steps
from bench.harness.cost import count
from bench.harness.inputs import setting
from tridet import ops

STEP_TARGET = 0.5  # of torchvision's host time
REPLAY_TARGET = 0.2
YOLO_TARGET = 0.25  # of the peer's
LAUNCH_TARGET = 30  # microseconds
SIDE = 32
# Padded sizes of up to 8 times the smallest, which is the first. Arithmetic would show in larger ones.
SIZES = [(SIDE * rows, SIDE * columns) for rows in range(1, 9) for columns in range(1, 8 // rows + 1)]
FEW_PROPOSALS = {
    "box_batch_size_per_image": 4,
    "rpn_pre_nms_top_n_train": 8,
    "rpn_pre_nms_top_n_test": 8,
    "rpn_post_nms_top_n_test": 4,
}
FEW_BOXES = {"fcos": {"topk_candidates": 8}, "retinanet": {"topk_candidates": 8}, "faster_rcnn": FEW_PROPOSALS}
# Most of their layers are not run by the executor, so they have a target only with graphs.
UNFUSED = {"faster_rcnn_v2": FEW_PROPOSALS, "faster_rcnn_mobilenet": FEW_PROPOSALS}
STEP_COLUMNS = ["Step", "tridet, ms", "torchvision, ms", "Ratio", f"At most {STEP_TARGET}"]
REPLAY_COLUMNS = ["Step as CUDA graphs", "tridet, ms", "Stock, ms", "Ratio", f"At most {REPLAY_TARGET}"]
YOLO_COLUMNS = ["Loss, forward and backward", "tridet, ms", "Peer, ms", "Ratio", f"At most {YOLO_TARGET}"]
DETR_COLUMNS = ["transformers' model, forward and backward", "tridet, ms", "transformers, ms", "Ratio", "Target met"]
DROP_IN_COLUMNS = ["Drop-in", "Microseconds", "Launches, PyTorch's included", "Per launch", f"At most {LAUNCH_TARGET}"]


@functools.cache
def narrow_model(family, own_model):
    model = stock_model(family, num_classes=3, min_size=SIDE, max_size=8 * SIDE, **(FEW_BOXES | UNFUSED)[family])
    if own_model:
        model = tridet.models.from_torchvision(model)
    step = 8 if "mobilenet" in family else 64  # which its numbers of channels are multiples of
    for tensor in (*model.parameters(), *model.buffers()):
        shape = [size // 8 if axis < 2 and size % step == 0 else size for axis, size in enumerate(tensor.shape)]
        tensor.data = tensor.data.flatten()[: torch.Size(shape).numel()].clone().view(shape)
    return model


def make_step(family, variant, training):
    """A function of images: forward and backward in bfloat16, or inference."""
    model = copy.deepcopy(narrow_model(family, own_model=variant == "own model")).train(training)
    forward = model
    if variant in ("accelerated", "captured"):
        tridet.accelerate(model, capture=variant == "captured")
    if variant == "own model":
        model.to(memory_format=torch.channels_last)
        forward = on_lists(model if training else model.predict, model.config)
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    boxes = torch.tensor([[2.0, 3, 20, 22], [8, 6, 30, 28], [12, 14, 24, 30]])
    targets = [{"boxes": boxes, "labels": torch.ones(3, dtype=torch.int64)} for _ in range(2)] if training else None

    def step(images):
        with torch.autocast("cpu", torch.bfloat16), torch.set_grad_enabled(training):
            outputs = forward(images, targets)
        if training:
            sum(outputs.values()).backward()
            for parameter in parameters:
                assert parameter.grad is not None
                parameter.grad = None

    step.model = model
    return step


def seconds(call, *arguments):
    start = time.thread_time()
    call(*arguments)
    return time.thread_time() - start


def time_steps(steps, sizes):
    """[size, step] seconds. A tall image and a wide one are padded to each size."""
    times = []
    for height, width in sizes:
        images = [torch.rand(3, height, SIDE), torch.rand(3, SIDE, width)]
        times.append([seconds(step, images) for step in steps])
    return times


def time_new_sizes(steps):
    """Time each size's first step, in a copy of this process, so that no cache here ever learns of those sizes."""
    fork = multiprocessing.get_context("fork")
    receiver, sender = fork.Pipe(duplex=False)

    def run():
        time_steps(steps[1:], SIZES[-1:])  # these two lines pay for copying the process's pages
        time_steps(steps, SIZES[:1])
        sender.send(time_steps(steps, SIZES[1:]))

    child = fork.Process(target=run)
    child.start()
    sender.close()
    times = receiver.recv()
    child.join()
    return times


def step_row(family, variant, training, new_sizes, profile):
    steps = [make_step(family, variant, training), make_step(family, "torchvision", training)]
    time_steps(steps, SIZES[:1] * 2)
    if new_sizes:  # the median size, each at the better of two tries
        tries = torch.tensor([time_new_sizes(steps) for _ in range(2)])
        ours, theirs = map(statistics.median, tries.amin(0).T.tolist())
    else:
        ours, theirs = map(min, zip(*time_steps(steps, SIZES[:1] * 20)))
    if profile:
        show_profile(lambda: time_steps(steps[:1], SIZES[1:] if new_sizes else SIZES[:1] * 20))
    return ratio_cells(ours, theirs, None if family in UNFUSED else STEP_TARGET)


def replay_row(family, training, profile):
    """The whole call: the transform, checking the model, copying inputs and outputs, and handing out gradients."""
    steps = [make_step(family, "captured", training), make_step(family, "torchvision", training)]
    time_steps(steps[:1], SIZES[:1] * 4)
    before = tridet.patch.report(steps[0].model).replays
    ours, theirs = map(min, zip(*time_steps(steps, SIZES[:1] * 20)))
    for stage, replays in tridet.patch.report(steps[0].model).replays.items():
        assert replays.replayed == before[stage].replayed + 20, f"{stage}: {replays}"
    if profile:
        show_profile(lambda: time_steps(steps[:1], SIZES[:1] * 20))
    return ratio_cells(ours, theirs, REPLAY_TARGET)


def fill_every_sample():
    """No kernel runs, so a box head would get no samples. In real training it gets all that it asks for."""
    sampling = importlib.import_module("tridet.ops.anchors.sample_boxes")._sample_boxes
    allocate = sampling.results

    def filled(*inputs, **options):
        samples = allocate(*inputs, **options)
        samples.counts.fill_(options["samples"])
        return samples

    sampling.results = filled


def yolo_row(model, repeats, profile):
    """16 images of 21 locations each, since arithmetic would show in the peer's time at more."""
    s = setting(torch.device("cpu"), images=16, size=(SIDE, SIDE), boxes=2)
    with tridet.backend("torch"):  # `accelerate` compares results, and the idle GPU gives none
        calls = [yolo_loss.build(contender, s, model, classes=3) for contender in ("tridet", yolo_loss.PEER)]
    times = [[min(seconds(call) for _ in range(repeats)) for call in calls] for _ in range(100 // repeats)]
    ours, theirs = map(min, zip(*times))
    if profile:
        show_profile(lambda: [calls[0]() for _ in range(50)])
    return ratio_cells(ours, theirs, YOLO_TARGET)


def detr_row(make_calls, target, profile):
    calls = make_calls()
    times = [list(map(seconds, calls)) for _ in range(22)]
    if profile:
        show_profile(lambda: [calls[0]() for _ in range(5)])
    return ratio_cells(*map(min, zip(*times[2:])), target)


def ratio_cells(ours, theirs, target):
    ratio = ours / theirs
    return [
        f"{ours * 1e3:.2f}",
        f"{theirs * 1e3:.2f}",
        f"{ratio:.2f}",
        report.verdict(target / ratio) if target else "",
    ]


def drop_ins():
    """For each drop-in, a call on tiny inputs, and those of them that get gradients."""
    s = setting(torch.device("cpu"), images=2, size=(SIDE, SIDE))
    boxes = s.random_boxes(8).requires_grad_()
    others = s.random_boxes(8)
    scores = torch.rand(8)
    logits = s.randn(8, 4)
    maps = s.maps(16, (4, 8, 16, 32))
    rois = list(s.random_boxes(2, 4))
    pool = ops.MultiScaleRoIAlign(list("0123"), 2, 2)
    call = functools.partial
    calls = {
        "nms": (call(ops.nms, others, scores, 0.5), []),
        "batched_nms": (call(ops.batched_nms, others, scores, torch.arange(8) % 2, 0.5), []),
        "sigmoid_focal_loss": (call(ops.sigmoid_focal_loss, logits, torch.zeros(8, 4), reduction="sum"), [logits]),
        "MultiScaleRoIAlign": (call(pool, dict(zip("0123", maps)), rois, [s.image_size] * 2), maps),
    }
    for name in ("roi_align", "roi_pool"):
        calls[name] = call(getattr(ops, name), maps[0], rois, 2, 1 / 4), maps[:1]
    for name in ("box_iou", "generalized_box_iou"):
        calls[name] = call(getattr(ops, name), boxes, others), [boxes]
    for name in ("generalized_box_iou_loss", "distance_box_iou_loss", "complete_box_iou_loss"):
        calls[name] = call(getattr(ops, name), boxes, others, reduction="sum"), [boxes]
    return calls


def drop_in_row(forward, inputs, profile):
    """With `inputs`, the call includes their gradients, and so the start of autograd's engine."""
    upstream = torch.ones_like(forward())
    call = (lambda: torch.autograd.grad(forward(), inputs, upstream)) if inputs else forward
    repeats = 20

    def repeat():
        for _ in range(repeats):
            call()

    microseconds = 1e6 * min(seconds(repeat) for _ in range(15)) / repeats
    if profile:
        show_profile(repeat)
    launches = count(call).launches
    each = microseconds / launches
    return [f"{microseconds:.0f}", launches, f"{each:.1f}", report.verdict(LAUNCH_TARGET / each)]


def show_profile(call):
    with cProfile.Profile() as profile:
        call()
    pstats.Stats(profile).strip_dirs().sort_stats("tottime").print_stats(30)


def step_rows():
    models = [(family, "accelerated") for family in FEW_BOXES] + [(family, "own model") for family in OWN_FAMILIES]
    rows = {}
    for (family, variant), mode, sizes in itertools.product(models, ("training", "inference"), ("fixed", "changing")):
        name = f"{family} {variant} {mode} {sizes} sizes"
        rows[name] = functools.partial(step_row, family, variant, mode == "training", sizes == "changing")
    for family, mode in itertools.product(UNFUSED, ("training", "inference")):
        row = functools.partial(step_row, family, "accelerated", mode == "training", new_sizes=False)
        rows[f"{family} accelerated {mode} fixed sizes"] = row
    return rows


def replay_rows():
    return {
        f"{family} captured {mode}": functools.partial(replay_row, family, mode == "training")
        for family, mode in itertools.product(FEW_BOXES | UNFUSED, ("training", "inference"))
    }


def yolo_rows():
    """When the two take turns, each finds the processor's caches cold, as a loss does after a network has run."""
    return {
        f"{model} loss {order}, beside {yolo_loss.PEER}": functools.partial(yolo_row, model, repeats)
        for model in yolo_loss.MODELS
        for order, repeats in (("repeated", 20), ("taking turns", 1))
    }


def detr_rows():
    return {name: functools.partial(detr_row, *row) for name, row in detr_host.rows().items()}


def drop_in_rows():
    rows = {}
    for name, (forward, inputs) in drop_ins().items():
        rows[f"drop-in {name} forward"] = functools.partial(drop_in_row, forward, [])
        if inputs:
            rows[f"drop-in {name} forward and backward"] = functools.partial(drop_in_row, forward, inputs)
    return rows


def main():
    parser = argparse.ArgumentParser("python -m bench.host_time", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help="only the rows that hold every word of some NAME")
    parser.add_argument("--profile", action="store_true", help="also print where tridet's time goes in each row")
    arguments = parser.parse_args()
    if idle_gpu.has_driver():
        parser.error("this machine has NVIDIA's driver, which the stand-in cannot replace: use python -m bench.run")
    if "TRITON_INTERPRET" in os.environ:
        parser.error("this times compiled kernels' launches: unset TRITON_INTERPRET")
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
    text = ""
    with tempfile.TemporaryDirectory() as folder:
        idle_gpu.install(folder)
        fill_every_sample()
        tables = (
            (STEP_COLUMNS, step_rows()),
            (REPLAY_COLUMNS, replay_rows()),
            (YOLO_COLUMNS, yolo_rows()),
            (yolo_steps.COLUMNS, yolo_steps.rows()),
            (DETR_COLUMNS, detr_rows()),
            (host_glue.COLUMNS, host_glue.rows()),
            (DROP_IN_COLUMNS, drop_in_rows()),
        )
        for columns, rows in tables:
            lines = []
            for name, row in rows.items():
                if report.is_chosen(name, arguments.names):
                    lines.append([name, *row(profile=arguments.profile)])
                    print(report.newest_line(columns, lines), flush=True)
            text += report.table(columns, lines) + "\n" if lines else ""
    if not text:
        parser.error(f"no row has such a name; they are {', '.join(name for _, rows in tables for name in rows)}")
    if not arguments.names:
        report.write("host_time", text)


if __name__ == "__main__":
    main()
