"""Mosaics, crops of large images, and the cache of decoded images."""

from collections import Counter

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision.transforms import v2

from tests.support.datasets import coco_of, write
from tridet.core.structures import IGNORED
from tridet.data import EvalLoader, TrainLoader, load_dataset
from tridet.data.loading import epochs, sources
from tridet.data.loading.patches import LEAST_VISIBLE
from tridet.runtime.backend import backend

SIZES = {"batch_size": 2, "min_size": 48, "max_size": 64}
MOSAIC = {"mosaic": 0.7, "scale_jitter": 0.6}
CROPS = {"tile_size": 40, "tile_scale": 0.75, "scale_jitter": 0.3}
SAMPLINGS = {"jitter": {"scale_jitter": 1.0}, "mosaic": MOSAIC, "crops": CROPS, "mosaic of crops": MOSAIC | CROPS}
each_sampling = pytest.mark.parametrize("options", SAMPLINGS.values(), ids=SAMPLINGS)


def painted(folder, sizes, boxes, suffix="png"):
    """Black images, on which each xywh box is red, or green if it is a crowd."""
    content = coco_of(boxes, sizes)
    for image, image_boxes in zip(content["images"], boxes):
        image["file_name"] = f"{image['id']}.{suffix}"
        picture = Image.new("RGB", (image["width"], image["height"]))
        for box in image_boxes:
            (left, top, width, height), colour = (box["bbox"], "lime") if isinstance(box, dict) else (box, "red")
            picture.paste(colour, (left, top, left + width, top + height))
        picture.save(folder / image["file_name"], quality=100, subsampling=0)
    return load_dataset(write(folder, {"labels.json": content})).split()


@pytest.fixture(scope="module")
def split(tmp_path_factory):
    sizes = [(90, 120), (121, 90), (100, 135), (100, 100)]
    boxes = [[[4 + 3 * n, 30 - 6 * n, 24, 30], {"bbox": [50, 45 + 4 * n, 30, 20], "iscrowd": 1}] for n in range(4)]
    return painted(tmp_path_factory.mktemp("painted"), sizes, boxes)


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    """JPEGs of noise, whose sides do not all halve."""
    folder = tmp_path_factory.mktemp("photos")
    sizes = [(96, 128), (197, 256), (130, 99), (400, 533)]
    content = coco_of([[[5, 9, 40, 30]]] * 4, sizes)
    for image, size in zip(content["images"], sizes):
        noise = np.random.default_rng(size).integers(256, size=(*size, 3), dtype=np.uint8)
        Image.fromarray(noise).save(folder / image["file_name"], quality=95)
    return load_dataset(write(folder, {"labels.json": content})).split()


@pytest.fixture
def decoded(monkeypatch):
    """How often each file has been decoded for training."""
    files = []
    decode = sources.decode
    monkeypatch.setattr(sources, "decode", lambda file, *rest: files.append(file) or decode(file, *rest))
    return lambda: Counter(files)


def batches(split, start, stop, **options):
    return [loaded.batch for loaded in TrainLoader(split, **SIZES | options).batches(start, stop)]


def covered(boxes, shape, margin):
    """Whether each pixel's centre is in one of the boxes, when they have grown by `margin`."""
    y, x = (torch.arange(side) + 0.5 for side in shape)
    left, top, right, bottom = (boxes + torch.tensor([-margin, -margin, margin, margin])).T[..., None, None]
    return ((x > left) & (x < right) & (y[:, None] > top) & (y[:, None] < bottom)).any(0)


@each_sampling
def test_boxes_and_ignored_regions_follow_the_pixels(split, options):
    labels_seen = Counter()
    for images, sizes, targets in batches(split, 0, 25, **options):
        for image, (height, width), boxes, labels, count in zip(images.int(), sizes, *targets):
            assert image.sum() == image[:, :height, :width].sum()
            boxes, labels = boxes[:count], labels[:count]
            red, green = image[0] - image[2] > 100, image[1] - image[2] > 100
            assert red[covered(boxes[labels == 0], red.shape, -0.5)].all()
            assert (red | green)[covered(boxes, red.shape, -0.5)].all()
            assert covered(boxes, red.shape, 0.5)[red].all()
            assert covered(boxes[labels == IGNORED], red.shape, 0.5)[green].all()
            labels_seen.update(labels.tolist())
    assert min(labels_seen[0], labels_seen[IGNORED]) > 15


@each_sampling
def test_a_batch_depends_on_neither_the_cache_nor_the_ranks_nor_the_start(photos, options):
    options = options | {"color_jitter": 0.3}
    whole = batches(photos, 0, 6, **options)
    torch.testing.assert_close(batches(photos, 3, 6, cache_gib=0, workers=2, **options), whole[3:], rtol=0, atol=0)
    halves = [batches(photos, 0, 6, batch_size=1, rank=rank, world_size=2, **options) for rank in range(2)]
    for joint, *parts in zip(whole, *halves):
        tensors = [(images, sizes, *targets) for images, sizes, targets in (joint, *parts)]
        assert all(torch.equal(both, torch.cat(each)) for both, *each in zip(*tensors))


@pytest.mark.usefixtures("kernels")
def test_the_kernel_draws_what_the_host_does_whether_images_are_kept_or_streamed(photos, device):
    options = MOSAIC | {"color_jitter": 0.3, "min_size": 24, "max_size": 32, "workers": 1}
    on_host = batches(photos, 0, 2, **options)
    with backend("triton"):
        kept, streamed = (batches(photos, 0, 2, device=device, cache_gib=gib, **options) for gib in (1, 0))
    torch.testing.assert_close(kept, streamed, rtol=0, atol=0)
    for found, expected in zip(kept, on_host):
        assert found.images.device.type == found.targets.boxes.device.type == device.type
        torch.testing.assert_close(found[1:], expected[1:], rtol=0, atol=0, check_device=False)
        assert 0 < (found.images.cpu().int() - expected.images).abs().max() <= 2


@pytest.mark.parametrize("min_size", [24, 48, 99, 150])
def test_without_augmentation_training_sees_what_evaluation_does(photos, min_size):
    sizes = {"batch_size": 1, "min_size": min_size, "max_size": 400}
    evaluated = {int(loaded.indices): loaded.batch for loaded in EvalLoader(photos, **sizes)}
    for loaded in TrainLoader(photos, flip=False, **sizes).batches(0, 4):
        expected = evaluated[int(loaded.indices)].images
        assert torch.equal(loaded.batch.images[..., : expected.shape[2], : expected.shape[3]], expected)


def test_a_paused_run_of_version_0_2_goes_on_with_its_own_batches(photos):
    """These are that version's values."""
    options = {"min_size": (40, 48, 56), "max_size": 64, "scale_jitter": 0.4, "color_jitter": 0.25, "seed": 5}
    [loaded] = TrainLoader(photos, batch_size=3, **options).batches(7, 8)
    assert loaded.indices.tolist() == [2, 1, 3]
    assert loaded.batch.image_sizes.tolist() == [[64, 49], [49, 64], [48, 64]]
    expected = torch.zeros(3, 8, 4)
    expected[::2, 0] = torch.tensor([[3.9192, 8.4615, 19.2727, 20], [47.6942, 4.8775, 51.5216, 7.8025]])
    torch.testing.assert_close(loaded.batch.targets.boxes, expected, rtol=0, atol=1e-4)


def test_a_kept_image_is_decoded_once_and_the_budget_decides(split, decoded):
    needed = 3 * split.sizes.prod(axis=1).sum() / 2**30
    kept = TrainLoader(split, **SIZES, **MOSAIC, cache_gib=needed, workers=2)
    assert kept.describe().startswith("Decoded images are kept in memory")
    for start in (0, 5):
        list(kept.batches(start, start + 5))
    assert decoded() == dict.fromkeys(split.files, 1)
    streamed = TrainLoader(split, **SIZES, cache_gib=0.999 * needed)
    assert streamed.describe().startswith("Images are decoded for each epoch")
    list(streamed.batches(0, 3 * streamed.steps_per_epoch))
    assert decoded() == dict.fromkeys(split.files, 1 + 3)


def test_mosaics_have_their_share_and_then_stop(tmp_path):
    split = painted(tmp_path, [(40, 40)] * 2, [[[0, 0, 40, 40]]] * 2)
    counts = torch.cat([batch.targets.counts for batch in batches(split, 0, 60, mosaic=0.3, mosaic_until=50)])
    assert set(counts[:100].tolist()) == {1, 4}
    assert 20 <= (counts[:100] == 4).sum() <= 40
    assert (counts[100:] == 1).all()


def test_an_object_that_is_mostly_cut_off_is_ignored_unless_it_fills_the_crop(tmp_path):
    split = painted(tmp_path, [(200, 200)] * 2, [[[x, 80, 20, 20] for x in range(0, 200, 25)], [[90, 90, 110, 110]]])
    seen = Counter()
    for loaded in TrainLoader(split, **SIZES, tile_size=50).batches(0, 60):
        for index, boxes, labels, count in zip(loaded.indices.tolist(), *loaded.batch.targets):
            shares = (boxes[:count, 2:] - boxes[:count, :2]).prod(1) / (20 * 20, 50 * 50)[index]
            assert torch.equal(labels[:count] == IGNORED, shares < LEAST_VISIBLE)
            seen.update((index, label) for label in labels[:count].tolist())
    assert len(seen) == 4


def test_an_epoch_has_few_crops_of_an_image_with_few_objects(tmp_path):
    split = painted(tmp_path, [(640, 640)] * 2, [[[x, 9, 8, 8] for x in range(0, 160, 10)], []])
    loader = TrainLoader(split, batch_size=1, min_size=1, max_size=1, tile_size=32)
    assert Counter(int(loaded.indices) for loaded in loader.batches(0, loader.steps_per_epoch)) == {0: 6, 1: 4}


def test_crops_follow_the_area_and_most_hold_an_object(tmp_path, monkeypatch):
    monkeypatch.setattr(epochs, "_LEAST_CROPS", 1000)
    split = painted(tmp_path, [(640, 640), (320, 480), (20, 50)], [[[600, 9, 8, 8]], [[0, 300, 8, 8]], []])
    loader = TrainLoader(split, batch_size=1, min_size=1, max_size=1, tile_size=32, tile_scale=0.5)
    epoch = list(loader.batches(0, loader.steps_per_epoch))
    assert Counter(int(loaded.indices) for loaded in epoch) == {0: 100, 1: 38, 2: 1}
    assert loader.shapes == [(32, 32)]
    assert {tuple(loaded.batch.image_sizes[0].tolist()) for loaded in epoch} == {(32, 32), (10, 25)}
    boxes = torch.cat([loaded.batch.targets.boxes[0, : loaded.batch.targets.counts[0]] for loaded in epoch])
    assert 0.65 < len(boxes) / len(epoch) < 0.85
    assert ((boxes[:, 2:] - boxes[:, :2] - 4).abs().amax(1) < 1e-4).float().mean() > 0.95


@pytest.mark.parametrize("options", [{"workers": 2, "mosaic": 0.5}, {"transforms": v2.RandomVerticalFlip()}])
def test_a_large_image_is_decoded_once_an_epoch_without_a_cache(split, decoded, monkeypatch, options):
    monkeypatch.setattr(epochs, "GROUP_PIXELS", 15_000)
    monkeypatch.setattr(epochs, "_LEAST_CROPS", 1000)
    loader = TrainLoader(split, **SIZES, tile_size=32, cache_gib=0, **options)
    assert loader.steps_per_epoch > 20
    list(loader.batches(0, loader.steps_per_epoch))
    assert decoded() == dict.fromkeys(split.files, 1)
    list(loader.batches(loader.steps_per_epoch, 2 * loader.steps_per_epoch))
    assert decoded().total() > len(split), "the images of earlier groups were never let go"


def test_a_pipeline_gets_the_crop(split):
    options = {"tile_size": 40, "flip": False}
    found = batches(split, 0, 4, transforms=lambda image, target: (image, target), **options)
    torch.testing.assert_close(found, batches(split, 0, 4, **options), rtol=0, atol=1e-5)


@pytest.mark.parametrize(
    "option", [{"mosaic": 1.5}, {"tile_size": -1}, {"tile_scale": 0}, {"tile_scale": np.nan}, {"cache_gib": -1}]
)
def test_a_bad_option_is_named(split, option):
    with pytest.raises(ValueError, match=next(iter(option))):
        TrainLoader(split, **SIZES, **option)
