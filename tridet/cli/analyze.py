"""`tridet analyze`."""

from __future__ import annotations

import argparse

from tridet import models
from tridet.cli.output import print_json, print_line, print_table
from tridet.data import load_dataset
from tridet.evaluation import Analysis, analyze, assigner_of, choose_input_size
from tridet.models.presets import PRESETS
from tridet.runtime.devices import choose_device
from tridet.runtime.reporter import Reporter
from tridet.training.recipes import RECIPES, suited_to

_LISTED = 10
_ADVICE = {
    "small": "are too small for any location or anchor; a larger --min-size may help",
    "duplicate": "nearly equal another box, which takes their place; they may be duplicates",
    "thin": "are too thin for the level that takes boxes of their length; --preset task_aligned assigns them",
    "long": "are longer than the head's bins reach; a smaller --max-size may help",
    "border": "have only anchors that cross the image's border, which this model ignores",
    "hidden": "get no location or anchor, because other boxes take them all",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--data",
        action="append",
        required=True,
        metavar="PATH",
        help="a data set's folder or annotation file; repeatable",
    )
    parser.add_argument("--train-split", nargs="+", action="extend", default=[], metavar="NAME", help="default: train")
    parser.add_argument("--val-split", metavar="NAME", help="default: val")
    parser.add_argument("--skip-unreadable", action="store_true", help="leave out missing and damaged images")
    parser.add_argument("--model", metavar="NAME", help=f"default: {models.DEFAULT_MODEL}, as in train")
    parser.add_argument("--recipe", choices=list(RECIPES), metavar="NAME", help="default: as in train on this device")
    parser.add_argument("--preset", metavar="NAME", help=f"for FCOS: {', '.join(PRESETS)} (default: as in train)")
    parser.add_argument("--single-level", type=int, metavar="STRIDE", help="one level that takes boxes of every size")
    parser.add_argument("--min-size", type=int, metavar="N", help="images' short side (default: as in train)")
    parser.add_argument("--max-size", type=int, metavar="N", help="the limit on their long side (default: the model's)")
    parser.add_argument("--device", default="auto", help="cpu, cuda, cuda:N or mps (default: a CUDA GPU, if any)")
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def run(arguments: argparse.Namespace) -> None:
    sizes = {name: size for name in ("min_size", "max_size") if (size := getattr(arguments, name)) is not None}
    device = choose_device(arguments.device)
    chosen = {name: value for name in ("model", "recipe") if (value := getattr(arguments, name))}
    recipe = suited_to(device, chosen)
    preset = arguments.preset or recipe.preset
    config = models.configure(recipe.model, 1, preset=preset, **sizes)
    if arguments.single_level is not None and arguments.single_level < 1:
        raise ValueError(f"--single-level takes a stride in pixels, such as 16, got {arguments.single_level}")
    dataset = load_dataset(
        arguments.data,
        train_splits=arguments.train_split,
        val_split=arguments.val_split,
        skip_unreadable=arguments.skip_unreadable,
    )
    notes = list(dataset.notes)
    if arguments.min_size is None:
        size = choose_input_size(dataset, config, arguments.max_size, recipe.object_size)
        config = config.with_size(size.min_size, size.max_size)
        notes += [size.note] if size.note else []
    reporter = Reporter()
    reporter.notes(notes)
    with reporter.bar("assigning") as progress:
        analysis = analyze(
            dataset,
            min_size=config.min_size,
            max_size=config.max_size,
            assigner=assigner_of(config, arguments.single_level),
            device=device,
            progress=progress,
        )
    if arguments.json:
        model = {"model": config.name, "preset": preset, "min_size": config.min_size, "max_size": config.max_size}
        print_json(analysis.to_dict() | model | {"format": dataset.format, "sources": dataset.sources, "notes": notes})
    else:
        for line in dataset.describe():
            print_line(line)
        print_line()
        name = config.name if preset is None else f"{config.name}, {preset} preset,"
        _print(analysis, f"{name} at {config.min_size} by at most {config.max_size} px")


def _print(analysis: Analysis, model: str) -> None:
    print_table(("Split", "Images", "Boxes"), ((name, n["images"], n["boxes"]) for name, n in analysis.splits.items()))
    print_table(
        ("Class", "Images", "Boxes", "Never learned"),
        ((name, n["images"], n["boxes"], n["missed"]) for name, n in analysis.per_class.items()),
    )
    labels = {
        "Images without objects": analysis.empty_images,
        "Most boxes in one image": analysis.most_boxes,
        **{f"{size.capitalize()} boxes": count for size, count in analysis.sizes.items()},
        "Crowds and difficult boxes, ignored": analysis.ignored,
        "Empty boxes, dropped": analysis.dropped,
        "Overhanging boxes, clipped": analysis.clipped,
    }
    print_table(("Labels", "Count"), labels.items())
    ratios = {
        "Best possible recall": analysis.best_possible_recall,
        "Ambiguous samples": analysis.ambiguous,
        "Ambiguous, of different classes": analysis.ambiguous_different_classes,
    }
    seen = {
        **{name: f"{ratio:.2%}" for name, ratio in ratios.items() if ratio is not None},
        **{f"Positives at stride {stride}": count for stride, count in analysis.positives_per_stride.items()},
        **{f"Box side, {name}": f"{side:g} px" for name, side in analysis.input_sizes.items()},
    }
    print_table((model, "Value"), seen.items())
    for cause, advice in _ADVICE.items():
        objects = [missed for missed in analysis.missed_objects if missed.cause == cause]
        if objects:
            print_line(f"{len(objects)} objects {advice}:")
        for missed in objects[:_LISTED]:
            width, height = missed.input_size
            print_line(f"  {missed.file}: {missed.name} at {missed.box}, seen as {width:g}x{height:g} px")
        if len(objects) > _LISTED:
            print_line(f"  and {len(objects) - _LISTED} more, which --json lists")
