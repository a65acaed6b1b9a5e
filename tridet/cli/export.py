"""`tridet export`."""

from __future__ import annotations

import argparse

from tridet.cli.options import add_fields, given_fields
from tridet.cli.output import print_line
from tridet.exporting import export
from tridet.inference.step import Adjustments
from tridet.models import load


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--checkpoint", required=True, metavar="FILE", help="a model.safetensors, or its folder")
    parser.add_argument("--out", required=True, metavar="FILE", help="such as model.onnx or model.pt2")
    parser.add_argument(
        "--fixed-shape",
        type=int,
        nargs=3,
        metavar=("BATCH", "HEIGHT", "WIDTH"),
        help="a graph for this shape alone, without resizing and without the last NMS",
    )
    parser.add_argument(
        "--check-images",
        nargs="+",
        action="extend",
        default=[],
        metavar="IMAGE_OR_FOLDER",
        help="also check the file on these",
    )
    parser.add_argument(
        "--winograd",
        action="store_true",
        help="in an ONNX file for any size, convolutions that are faster on one or two CPU threads and slower on many",
    )
    add_fields(parser, "changing the model's own settings", Adjustments)


def run(arguments: argparse.Namespace) -> None:
    compared = export(
        load(arguments.checkpoint),
        arguments.out,
        fixed_shape=arguments.fixed_shape,
        check_images=arguments.check_images,
        winograd=arguments.winograd,
        **given_fields(arguments, Adjustments),
    )
    if compared:
        print_line(f"{arguments.out} is written, and agrees with the model on {compared} detections")
    else:
        print_line(f"{arguments.out} is written, but like the model it finds nothing in the images that were tried")
        print_line("To compare boxes too, pass --check-images with a photo that has objects")
