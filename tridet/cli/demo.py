"""`tridet demo`."""

from __future__ import annotations

import argparse
from pathlib import Path

from tridet.cli.output import print_line, print_scores
from tridet.data import load_dataset, make_shapes
from tridet.evaluation import save_drawings
from tridet.evaluation.scores import first_known
from tridet.runtime.files import OutputFolder
from tridet.runtime.reporter import Reporter
from tridet.training import train
from tridet.training.run.folder import RunFolder

_SIZE = 96, 128
_OPTIONS = {"fcos_tiny": {}, "faster_rcnn_tiny": {"rpn": {"train_post_nms": 200}, "roi": {"samples": 64}}}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--out", default="runs/demo", metavar="DIR", help="default: runs/demo")
    parser.add_argument("--model", default="fcos_tiny", choices=list(_OPTIONS), help="default: fcos_tiny")
    parser.add_argument("--steps", type=int, default=192, metavar="N", help="default: %(default)s")
    parser.add_argument("--device", default="auto", help="cpu, cuda, cuda:N or mps (default: a CUDA GPU, if any)")


def run(arguments: argparse.Namespace) -> None:
    outputs = OutputFolder(arguments.out)
    _check_replaceable(outputs)
    with outputs.writing() as scratch:
        make_shapes(scratch / "shapes", size=_SIZE)
    out = outputs.path
    data = out / "shapes"
    result = train(
        data=data,
        model=arguments.model,
        out=out,
        overwrite=True,
        backbone="random",
        min_size=_SIZE[0],
        max_size=_SIZE[1],
        steps=arguments.steps,
        device=arguments.device,
        model_options=_OPTIONS[arguments.model],
    )
    assert result.evaluation is not None
    print_scores(result.evaluation.scores, result.evaluation.proposal_recall)
    with outputs.writing() as scratch:
        val = load_dataset(data).split("val")
        min_score = first_known(result.evaluation.scores.threshold)
        save_drawings(scratch / "drawn", val, result.evaluation.results, min_score, limit=8)
    print_line(
        f"AP {result.evaluation.scores.ap:.3f} on shapes that it had not seen; its boxes are drawn in {out / 'drawn'}"
    )
    print_line(f"The model is {result.checkpoint}; its log and curves are beside it")


def _check_replaceable(outputs: OutputFolder) -> None:
    """A demo replaces an earlier demo, and nothing else."""
    outputs.check("shapes/**/*", "drawn/**/*")
    folder = RunFolder(outputs.path, Reporter())
    folder.working_folder(resume=False, overwrite=True)
    trained_on = Path(str((folder.recorded_settings() or {}).get("data")))
    if folder.checkpoint.exists() and not (trained_on.name == "shapes" and (outputs.path / "shapes").exists()):
        raise FileExistsError(f"{folder.checkpoint} is not from a demo: choose another --out")
