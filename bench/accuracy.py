"""Trains torchvision's detector as `tridet train` would train tridet's, and scores it on the test split.

It takes `tridet train`'s flags. Both start from the same weights, and get the same batches, optimiser and rates.
torchvision's class gives the losses, by its own conventions. It has no regions to ignore, so those are background.
The last step's weights are scored in tridet's model of the same conventions, whose detections equal torchvision's.
"""

import argparse
from dataclasses import replace

import torch
from torch import nn

from tridet import models
from tridet.cli import train as command
from tridet.cli.output import print_scores
from tridet.data import TrainLoader, load_dataset
from tridet.runtime.devices import choose_device
from tridet.runtime.reporter import Reporter
from tridet.runtime.settings import merged
from tridet.training import TrainStep, configure, make_optimizer, set_learning_rate
from tridet.training.optim.optimizer import learning_rate
from tridet.training.run.first_model import first_model

RCNN_CONVENTIONS = {"rpn": {"locations": "anchor"}, "roi": {"aligned": False}}


class Stock(nn.Module):
    """torchvision's model, on the very parameters of tridet's, called with a `Batch`."""

    def __init__(self, model):
        super().__init__()
        self.first_label = model.background_rows
        self.model = models.to_torchvision(model)
        self.model.load_state_dict(model.state_dict(keep_vars=True), assign=True)
        self.model.transform.resize = lambda image, target: (image, target)

    def forward(self, batch, process_group):
        sizes = batch.image_sizes.tolist()
        pixels = batch.images.to(next(self.parameters()).dtype) / 255
        images = [image[:, :height, :width] for image, (height, width) in zip(pixels, sizes)]
        targets = []
        for target in batch.targets.to_list():
            is_object = target["labels"] >= 0
            targets.append(
                {"boxes": target["boxes"][is_object], "labels": target["labels"][is_object] + self.first_label}
            )
        return self.model(images, targets)


def train_stock(config, dataset):
    """tridet's model, with the weights that torchvision's losses led to."""
    if models.configure(config.model, 1).family == "fcos":
        config = replace(config, preset="torchvision")
    else:
        config = replace(config, model_options=merged(config.model_options, RCNN_CONVENTIONS))
    reporter = Reporter()
    split = dataset.train_val(config.seed, config.val_fraction).train
    model = first_model(config, None, dataset, split, reporter)
    model.to(choose_device(config.device), memory_format=torch.channels_last)
    loader = TrainLoader(
        split,
        min_size=config.train_sizes or model.config.min_size,
        max_size=model.config.max_size,
        **{name: getattr(config, name) for name in ("batch_size", "flip", "scale_jitter", "color_jitter", "seed")},
    )
    optimizer = make_optimizer(model, config)
    update = TrainStep(Stock(model), optimizer, precision=config.precision, clip_norm=config.clip_norm)
    steps = config.length(loader.steps_per_epoch)
    torch.manual_seed(config.seed)
    with reporter.bar("training") as show:
        for step, loaded in enumerate(loader.batches(0, steps)):
            set_learning_rate(optimizer, learning_rate(config, step, steps))
            show(step + 1, steps, f"loss {sum(update(loaded.batch).values()):.3f}")
    return model


def main(argv=None):
    parser = argparse.ArgumentParser("python -m bench.accuracy", description=__doc__)
    command.add_arguments(parser)
    config = configure(**command.settings_of(parser.parse_args(argv)))
    dataset = load_dataset(config.data, **config.split_choice())
    test = dataset.split("test")
    model = train_stock(config, dataset)
    for split in (dataset.train_val(config.seed, config.val_fraction).val, test):
        print(f"On {split.name}:")
        print_scores(models.evaluate_model(model, split, recall=False).scores)


if __name__ == "__main__":
    main()
