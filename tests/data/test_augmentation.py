import multiprocessing
import random
import signal
import subprocess

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision import tv_tensors
from torchvision.ops import masks_to_boxes
from torchvision.transforms import v2

from tests.support.datasets import coco_of, write
from tridet.data import DataError, TrainLoader, load_dataset
from tridet.data.loading.jitter import Jitter

SIZES = {"batch_size": 2, "min_size": 60, "max_size": 96}
JITTER = {"scale_jitter": 1.0, "color_jitter": 0.2}


def shaken(image, target):
    """Draws from the generators that a user's own step might."""
    return (image.int() + random.randrange(9) + np.random.randint(9)).clamp(0, 255).byte(), target


PIPELINE = v2.Compose(
    [
        v2.RandomZoomOut(side_range=(1, 1.5)),
        v2.RandomIoUCrop(min_scale=0.6),
        v2.RandomVerticalFlip(),
        v2.RandomApply([v2.RandomRotation((90, 90), expand=True)]),
        v2.SanitizeBoundingBoxes(),
        v2.ConvertBoundingBoxFormat("CXCYWH"),
        shaken,
    ]
)
AUGMENTED = pytest.mark.parametrize("options", [JITTER, {"transforms": PIPELINE}], ids=["jitter", "transforms"])


@pytest.fixture(scope="module")
def split(tmp_path_factory):
    """Each image has one red rectangle on black, off its centre."""
    folder = tmp_path_factory.mktemp("red")
    sizes = [(90, 120), (120, 90), (80, 130), (100, 100)]
    boxes = [[6 + 5 * number, 30 - 6 * number, 30, 40] for number in range(4)]
    content = coco_of([[box] for box in boxes], sizes)
    for image, (left, top, width, height) in zip(content["images"], boxes):
        image["file_name"] = f"{image['id']}.png"
        picture = Image.new("RGB", (image["width"], image["height"]))
        picture.paste("red", (left, top, left + width, top + height))
        picture.save(folder / image["file_name"])
    return load_dataset(write(folder, {"labels.json": content})).split()


@AUGMENTED
def test_boxes_stay_on_their_objects_and_shapes_stay_few(split, options):
    loader = TrainLoader(split, **SIZES, **options)
    seen = set()
    for (images, sizes, targets), *_ in loader.batches(0, 40):
        assert images.shape[2:] in loader.shapes
        for image, (height, width), boxes, count in zip(images, sizes, targets.boxes, targets.counts):
            assert image.sum() == image[:, :height, :width].sum()
            red = image[0].int() - image[1] > 70
            if count and red.any():
                drawn = masks_to_boxes(red[None])[0] + torch.tensor([0, 0, 1, 1])
                torch.testing.assert_close(boxes[0], drawn, rtol=0, atol=1.01)
                seen.add(tuple(drawn.tolist()))
            else:
                assert red.sum() == 0
    assert len(seen) > 60


@AUGMENTED
def test_an_augmented_batch_depends_on_its_number_alone(split, options):
    def batches(start, **changes):
        return [loaded.batch for loaded in TrainLoader(split, **(SIZES | options | changes)).batches(start, 6)]

    before = torch.get_rng_state(), random.getstate(), np.random.get_state()[1].tolist()
    whole = batches(0)
    assert torch.equal(torch.get_rng_state(), before[0])
    assert (random.getstate(), np.random.get_state()[1].tolist()) == before[1:]
    torch.testing.assert_close(batches(3, workers=2), whole[3:], rtol=0, atol=0)
    halves = [batches(0, batch_size=1, rank=rank, world_size=2) for rank in range(2)]
    for joint, *parts in zip(whole, *halves):
        assert torch.equal(torch.cat([part.images for part in parts]), joint.images)
        assert torch.equal(torch.cat([part.targets.boxes for part in parts]), joint.targets.boxes)


def recoloured(pixels, brightness, contrast, saturation):
    """[..., 3] pixels, where a draw of 1 is a factor of 1.25, and one of 0 is a factor of 0.8."""
    matrix = torch.from_numpy(Jitter(color=0.25).colours(np.array([0, 0, 0, brightness, contrast, saturation])))
    return pixels.float() @ matrix[:, :3].T + matrix[:, 3]


def test_colours_change_as_torchvisions_do():
    image = torch.randint(200, (3, 8, 8), dtype=torch.uint8)
    expected = v2.functional.adjust_brightness(v2.functional.adjust_saturation(image / 255, 0.8), 1.25) * 255
    found = recoloured(image.permute(1, 2, 0), 1, 0.5, 0).permute(2, 0, 1)
    torch.testing.assert_close(found, expected, rtol=0, atol=0.01)


def test_contrast_turns_about_middle_grey():
    greys = torch.tensor([[108], [128], [148]]).expand(3, 3)
    assert recoloured(greys, 1, 0, 0.5).round().tolist() == [[140] * 3, [160] * 3, [180] * 3]


def test_a_rotation_may_expand_the_image(split):
    rotation = v2.RandomRotation(15, expand=True)
    for loaded in TrainLoader(split, **SIZES, transforms=rotation).batches(0, 6):
        red = masks_to_boxes(loaded.batch.images[:, 0] > 128) + torch.tensor([0, 0, 1, 1])
        assert (loaded.batch.targets.boxes[:, 0] - red).abs().max() < 2


def test_a_crop_may_leave_a_sliver_in_the_first_pixel(split):
    def crop(image, target):
        return image, target | {"boxes": torch.tensor([[0, 0, 0.5, 0.75]])}

    [loaded] = TrainLoader(split, **SIZES, transforms=crop).batches(0, 1)
    assert loaded.batch.targets.counts.tolist() == [1, 1]


def test_colour_jitter_changes_the_pixels_and_not_the_boxes(split):
    plain, jittered = (
        next(TrainLoader(split, batch_size=2, min_size=48, max_size=64, color_jitter=amount).batches(0, 1)).batch
        for amount in (0.0, 1.0)
    )
    assert (plain.images.float() - jittered.images).abs().mean() > 2
    assert torch.equal(plain.targets.boxes, jittered.targets.boxes)


def test_a_pipeline_gets_tv_tensors_and_may_give_floats(split):
    def check(image, target):
        assert isinstance(image, tv_tensors.Image)
        assert target["boxes"].canvas_size == image.shape[1:]
        return v2.ToDtype(torch.float32, scale=True)(image), target

    plain, floats = (
        list(TrainLoader(split, **SIZES, flip=False, transforms=own).batches(0, 2)) for own in (None, check)
    )
    torch.testing.assert_close(floats, plain, rtol=0, atol=1e-4)


def test_floats_may_overshoot_as_interpolation_makes_them(split):
    resize = v2.Resize(150, v2.InterpolationMode.BICUBIC)
    pipelines = resize, v2.Compose([v2.ToDtype(torch.float32, scale=True), resize])
    [plain], [floats] = (TrainLoader(split, **SIZES, transforms=own).batches(0, 1) for own in pipelines)
    assert (floats.batch.images.float() - plain.batch.images).abs().mean() < 0.5


@pytest.mark.skipif(not hasattr(signal, "sigwaitinfo"), reason="needs the sender of a signal")
def test_only_its_parent_terminates_a_worker(split):
    others = set(multiprocessing.active_children())
    batches = TrainLoader(split, **SIZES, transforms=PIPELINE, workers=1).batches(0, 8)
    next(batches)
    [worker] = set(multiprocessing.active_children()) - others
    subprocess.run(f"kill -TERM {worker.pid}", shell=True, check=True)
    assert all(next(batches) for _ in range(6))
    worker.terminate()
    worker.join(30)
    assert worker.exitcode == 0


@pytest.mark.parametrize(
    ("transforms", "error", "message"),
    [
        (v2.Compose([v2.ToDtype(torch.float32, True), v2.Normalize([0.5] * 3, [0.2] * 3)]), DataError, "Normalize"),
        (lambda image, target: image, TypeError, "must return an image, and a dict"),
        (lambda image, target: (image, target | {"labels": torch.ones(3)}), ValueError, "for 3 labels"),
        (lambda image, target: (image, target | {"labels": target["labels"] + 9}), ValueError, "the label 9"),
        (lambda image, target: (image, target | {"boxes": target["boxes"] * torch.nan}), ValueError, "not finite"),
        (lambda image, target: (image, target | {"boxes": target["boxes"] / 130}), ValueError, "not fractions"),
        (lambda image, target: (image[:, 10:], target), ValueError, "must do so to both"),
    ],
)
def test_a_pipeline_that_gives_something_else_is_refused(split, transforms, error, message):
    with pytest.raises(error, match=message):
        list(TrainLoader(split, **SIZES, transforms=transforms).batches(0, 1))
