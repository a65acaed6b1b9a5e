"""`tridet predict`."""

from __future__ import annotations

import argparse
from pathlib import Path

from tridet.cli.options import add_inference_arguments, check_min_score, inference_options
from tridet.cli.output import print_line
from tridet.data import find_images, load_dataset, with_ids_of
from tridet.evaluation import save_drawings, write_results
from tridet.evaluation.scores import first_known
from tridet.inference.running import cap_notes, class_names, run_model
from tridet.models.weights.checkpoint import Checkpoint
from tridet.runtime.devices import choose_device
from tridet.runtime.files import OutputFolder
from tridet.runtime.reporter import Reporter


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("images", nargs="+", metavar="IMAGE_OR_FOLDER")
    parser.add_argument("--checkpoint", required=True, metavar="FILE", help="a model.safetensors, or its folder")
    parser.add_argument("--out", required=True, metavar="DIR", help="for detections.json and drawn/")
    parser.add_argument(
        "--data", action="append", metavar="PATH", help="a data set that lists these images: use its ids for them"
    )
    parser.add_argument(
        "--min-score",
        type=float,
        metavar="S",
        help="the least score to write and to draw (default: the model's threshold; with --data, all are written)",
    )
    parser.add_argument("--draw", action=argparse.BooleanOptionalAction, default=True, help="save drawn images")
    add_inference_arguments(parser)


def run(arguments: argparse.Namespace) -> int:
    check_min_score(arguments.min_score)
    options = inference_options(arguments)
    checkpoint = Checkpoint.read(arguments.checkpoint)
    model = checkpoint.model().to(choose_device(arguments.device))
    drawn_score = first_known(arguments.min_score, model.threshold)
    written_score = first_known(arguments.min_score, 0 if arguments.data else drawn_score)  # AP counts weak boxes too
    out = Path(arguments.out).expanduser()
    images = find_images(arguments.images, class_names(model), checkpoint.category_ids)
    reporter = Reporter()
    reporter.notes(images.notes)
    split = images.split if arguments.data is None else with_ids_of(load_dataset(arguments.data), images.split)
    outputs = OutputFolder(out, inputs=map(Path, split.files))
    outputs.check("detections.json")
    if arguments.draw:
        outputs.check("drawn/**/*")

    with outputs.writing() as scratch, reporter.bar("detecting") as progress:
        results = run_model(model, split, progress=progress, **options)
        written = results.select(results.scores >= written_score)
        write_results(scratch / "detections.json", split, written)
    cap = options.get("max_detections") or model.config.max_detections
    reporter.notes(cap_notes(results, cap, drawn_score))
    print_line(f"{len(written)} detections in {len(split)} images reach --min-score {written_score}")
    print_line(f"They are in {out / 'detections.json'}")
    if arguments.draw:
        pixel_range = options.get("pixel_range") or model.config.pixel_range
        with outputs.writing() as scratch:
            save_drawings(scratch / "drawn", split, results, drawn_score, pixel_range=pixel_range)
        origin = ", the model's threshold," if arguments.min_score is None and model.threshold is not None else ""
        drawn = (results.scores >= drawn_score).sum()
        print_line(f"The {drawn} that reach {drawn_score}{origin} are drawn in {out / 'drawn'}")
    for cause in images.unreadable:
        reporter.say(f"tridet: error: {cause}")
    return 1 if images.unreadable else 0
