"""`tridet predict`."""

from __future__ import annotations

import argparse

from tridet.cli.options import CHECKPOINT_HELP, add_inference_arguments, check_min_score, inference_options
from tridet.cli.output import print_line
from tridet.cli.predict_video import VideoPredictor
from tridet.data import DataError, Split, find_images, load_dataset, with_ids_of
from tridet.data.video.reading import is_video
from tridet.evaluation import save_drawings, write_results
from tridet.evaluation.scores import first_known
from tridet.inference.notes import cap_notes, size_notes
from tridet.inference.running import Runner, class_names
from tridet.models.weights.starting_points import read_checkpoint
from tridet.runtime.devices import choose_device
from tridet.runtime.files import OutputFolder
from tridet.runtime.reporter import Reporter


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("images", nargs="+", metavar="IMAGE_FOLDER_OR_VIDEO")
    parser.add_argument("--checkpoint", required=True, metavar="FILE", help=CHECKPOINT_HELP)
    parser.add_argument("--out", required=True, metavar="DIR", help="for detections.json, drawn/ and videos/")
    parser.add_argument(
        "--data", action="append", metavar="PATH", help="a data set that lists these images: use its ids for them"
    )
    parser.add_argument(
        "--min-score",
        type=float,
        metavar="S",
        help="the least score to write and to draw (default: the model's threshold; with --data, all are written)",
    )
    parser.add_argument("--draw", action=argparse.BooleanOptionalAction, default=True, help="save drawn copies")
    add_inference_arguments(parser)


def run(arguments: argparse.Namespace) -> int:
    check_min_score(arguments.min_score)
    options = inference_options(arguments)
    videos = list(filter(is_video, arguments.images))
    stills = [path for path in arguments.images if not is_video(path)]
    if videos and arguments.data:
        raise ValueError(f"--data gives ids to images, and {videos[0]} is a video: run it without")
    checkpoint = read_checkpoint(arguments.checkpoint)
    model = checkpoint.model().to(choose_device(arguments.device))
    runner = Runner(model, **options)
    reporter = Reporter()
    errors: list[str] = []
    split = None
    if stills:
        images = find_images(stills, class_names(model), checkpoint.category_ids)
        reporter.notes(images.notes)
        errors += images.unreadable
        split = images.split if arguments.data is None else with_ids_of(load_dataset(arguments.data), images.split)
    outputs = OutputFolder(arguments.out, inputs=[*videos, *(() if split is None else split.files)])
    min_score = first_known(arguments.min_score, model.threshold)
    predictor = VideoPredictor(videos, runner, model.config, outputs, min_score, arguments.draw)

    try:
        if split is not None:
            reporter.notes(size_notes(split.sizes, model.config, runner.config))
            _predict_images(arguments, split, runner, outputs, min_score)
        for path in predictor.names:
            try:
                predictor.run(path)
            except DataError as error:
                errors.append(str(error))
    finally:  # also after Ctrl-C, since the results of the earlier files stay
        for cause in errors:
            reporter.say(f"tridet: error: {cause}")
    return 1 if errors else 0


def _predict_images(
    arguments: argparse.Namespace, split: Split, runner: Runner, outputs: OutputFolder, drawn_score: float
) -> None:
    outputs.check("detections.json")
    if arguments.draw:
        outputs.check("drawn/**/*")
    written_score = first_known(arguments.min_score, 0 if arguments.data else drawn_score)  # AP counts weak boxes too
    reporter = Reporter()
    with outputs.writing() as scratch, reporter.bar("detecting") as progress:
        results, cutoffs = runner.on_split(split, progress=progress)
        written = results.select(results.scores >= written_score)
        write_results(scratch / "detections.json", split, written)
    reporter.notes(cap_notes(cutoffs, runner.config, drawn_score))
    print_line(f"{len(written)} detections in {len(split)} images reach --min-score {written_score}")
    print_line(f"They are in {outputs.path / 'detections.json'}")
    if arguments.draw:
        with outputs.writing() as scratch:
            save_drawings(scratch / "drawn", split, results, drawn_score, pixel_range=runner.config.pixel_range)
        has_threshold = arguments.min_score is None and runner.model.threshold is not None
        origin = ", the model's threshold," if has_threshold else ""
        drawn = (results.scores >= drawn_score).sum()
        print_line(f"The {drawn} that reach {drawn_score}{origin} are drawn in {outputs.path / 'drawn'}")
