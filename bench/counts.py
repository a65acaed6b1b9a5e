"""Counts launches, host syncs and bytes, with no GPU. With no NAME, it also writes bench/results/counts.md."""

import os

os.environ.update(TRITON_INTERPRET="1", CUDA_VISIBLE_DEVICES="")

import argparse
import dataclasses
from functools import partial
from typing import NamedTuple
from unittest.mock import patch

import torch

import tridet
from bench import report
from bench.case import Case
from bench.cases import fcos_loss, from_harness, postprocess, rois, steps, two_stage, yolo_loss
from bench.harness.cost import batched_nms_as_on_cuda, count, measure
from bench.timing import refuse_fallbacks

SIZE = (128, 192)  # small enough for Triton's interpreter, which tells the bytes
HEADING = f"""\
Counts for images of {SIZE[0]}x{SIZE[1]} in float32, with torch {torch.__version__}.
Launches and syncs are for 2 images, with what a third adds in brackets. Megabytes are for one image.
Whole steps are accelerated, on images of half those sides, and include the optimiser.
The peer is torchvision, unless the row names another."""
COLUMNS = ["Stage", "Launches", "Syncs", "MB", "Peer: launches", "Syncs", "MB"]
STAGES = [
    Case("FCOS assignment and losses", fcos_loss.build, {"classes": 80}),
    Case("FCOS post-processing", postprocess.build_fcos, {"classes": 80}),
    *(Case(name, partial(from_harness, stage), {}) for name, stage in two_stage.STAGES.items()),
    Case("Multi-scale RoIAlign", partial(rois.build, "MultiScaleRoIAlign"), {"channels": 64, "rois": 8, "bins": 7}),
    Case("Faster R-CNN post-processing", postprocess.build_faster_rcnn, {"classes": 80}),
]
STAGES += [
    Case(f"{model} loss, beside {yolo_loss.PEER}", yolo_loss.build, {"model": model}, cpu={yolo_loss.PEER: None})
    for model in yolo_loss.MODELS
]
STEPS = [
    Case(
        f"A whole {title} training step",
        partial(steps.build, family, True),
        {"size": (64, 96)},
        variants=("accelerated",),
    )
    for title, family in (("FCOS", "fcos"), ("Faster R-CNN", "faster_rcnn"))
]


class Counts(NamedTuple):
    launches: int  # for 2 images
    more_launches: int  # for a third
    syncs: int  # for 2 images
    bytes: int | None  # for 1 image

    def cells(self):
        megabytes = "" if self.bytes is None else f"{self.bytes / 1e6:.2f}"
        return [f"{self.launches} ({self.more_launches:+})", self.syncs, megabytes]


def counts_of(case, contender):
    def cost(counter, images):
        parameters = {"images": images, "size": SIZE, "channels_last": True} | case.parameters
        call = dataclasses.replace(case, parameters=parameters).make_call(contender, torch.device("cpu"))
        with tridet.backend("triton"), patch.object(torch.Tensor, "is_cpu", False):
            count(call)  # fills caches, and makes an optimiser's state
            return counter(call)

    two = cost(count, 2)
    three = cost(count, 3)
    one_image = cost(measure, 1).bytes if case in STAGES else None  # a whole step is too slow to interpret
    return Counts(two.launches, three.launches - two.launches, two.syncs, one_image)


def shortfalls(name, ours, theirs):
    """A sentence for each count in which tridet is behind."""
    for kind in ("launches", "syncs", "bytes"):
        our_count = getattr(ours, kind)
        peer_count = getattr(theirs, kind)
        if our_count is not None and our_count > peer_count:
            yield f"- {name} needs {our_count:,} {kind}, where its peer needs {peer_count:,}."


def main():
    parser = argparse.ArgumentParser("python -m bench.counts", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help="only the rows that hold every word of some NAME")
    names = parser.parse_args().names
    cases = [case for case in STAGES + STEPS if report.is_chosen(case.name, names)]
    if not cases:
        parser.error(f"no row has such a name; they are {'; '.join(case.name for case in STAGES + STEPS)}")
    refuse_fallbacks()
    rows = []
    behind = []
    for case in cases:
        ours = counts_of(case, case.variants[0])
        with batched_nms_as_on_cuda():
            theirs = counts_of(case, next(iter(case.cpu), "torchvision"))
        rows.append([case.name, *ours.cells(), *theirs.cells()])
        behind += shortfalls(case.name, ours, theirs)
        print(report.newest_line(COLUMNS, rows), flush=True)
    if not names:
        ending = "\n".join(["tridet is behind here:\n", *behind]) if behind else "tridet is behind in none of these."
        text = f"{HEADING}\n\n{report.table(COLUMNS, rows)}\n{ending}\n"
        (report.RESULTS / "counts.md").write_text(text, encoding="utf-8")


if __name__ == "__main__":
    main()
