"""`tridet tune`."""

from __future__ import annotations

import argparse
from pathlib import Path

import torch

from tridet import models
from tridet.cli.output import print_line
from tridet.core.structures import Batch
from tridet.diagnostics.tune import check_tunable, export, tune, tuned_configs
from tridet.diagnostics.workload import Setting, all_workloads
from tridet.inference import InferenceStep
from tridet.runtime.devices import choose_device
from tridet.runtime.files import OutputFolder
from tridet.training import TrainStep, make_optimizer


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--model", choices=models.NAMES, metavar="NAME", help="tune for this model, not for every op")
    parser.add_argument("--classes", type=int, default=80, metavar="N", help="the model's classes (default: 80)")
    parser.add_argument("--batch-size", type=int, default=4, metavar="N", help="its images per GPU (default: 4)")
    parser.add_argument("--device", default="auto", help="cuda or cuda:N")
    parser.add_argument("--export", type=Path, metavar="DIR", help="also write the chosen configs there, as JSON")


def run(arguments: argparse.Namespace) -> None:
    if arguments.batch_size < 1:
        raise ValueError(f"--batch-size must be at least 1, got {arguments.batch_size}")
    device = choose_device(arguments.device)
    check_tunable(device)
    if arguments.model is not None:
        run_once(models.configure(arguments.model, arguments.classes, True), arguments.batch_size, device)
    else:
        for workload in all_workloads():
            print(f"tuning {workload.name}", flush=True)
            tune(workload, device)
    variants = sum(map(len, tuned_configs().values()))
    print_line(f"{variants} kernel variants are tuned for {torch.cuda.get_device_name(device)}")
    if arguments.export is not None:
        outputs = OutputFolder(arguments.export)
        with outputs.writing() as scratch:
            name = export(scratch, device).name
        print_line(f"Their configs are in {outputs.path / name}")


def run_once(config: models.ModelConfig, images: int, device: torch.device) -> None:
    """A step of inference and one of training, which launch the variants for this model's channels and classes."""
    model = models.from_config(config).to(device)
    setting = Setting(device, images=images, image_size=(config.min_size, config.max_size), boxes=20)
    pixels = torch.zeros(images, *setting.image_size, 3, dtype=torch.uint8, device=device).permute(0, 3, 1, 2)
    batch = Batch(pixels, setting.image_sizes(), setting.targets(config.num_classes))
    InferenceStep(model.eval())(batch)
    TrainStep(model.train(), make_optimizer(model))(batch)
