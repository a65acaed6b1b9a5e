"""Tiles, with a perfect stand-in for the network, whose results on a whole image are known."""

import json

import numpy as np
import pytest
import torch
from PIL import Image
from scipy import ndimage
from torchvision.ops import box_iou, nms

import tridet
from tests.support import toy
from tridet.cli import main
from tridet.core.structures import Batch, Detections, pad_rows
from tridet.data.images import read_image
from tridet.inference import running
from tridet.inference.tiles import input_side, plan_tiles

TILE = 100


def blobs(batch, limit, largest):
    """Each white patch in the red channel is a box of class 0, and each in the green one of class 1."""
    images = []
    for image in batch.images.numpy():
        patches = [(label, at) for label in (0, 1) for at in ndimage.find_objects(ndimage.label(image[label] > 127)[0])]
        rows = [[x.start, y.start, x.stop, y.stop, label] for label, (y, x) in patches]
        rows = [row for row in rows if largest(row[2] - row[0], row[3] - row[1])]
        images.append(torch.tensor(rows[:limit], dtype=torch.int64).reshape(-1, 5))
    rows, counts = pad_rows(images, limit), torch.tensor([len(image) for image in images])
    is_real = torch.arange(limit) < counts[:, None]
    return Detections(rows[..., :4].float(), 0.9 * is_real, rows[..., 4].where(is_real, -1), counts)


def perfect(limit=100, sees=lambda width, height: True):
    model = toy.model(classes=2, min_size=TILE, max_size=TILE, fcos={"max_detections": limit})
    model.batches = []
    model.predict = lambda batch: model.batches.append(batch.images.shape) or blobs(batch, limit, sees)
    return model


def painted(size, boxes, labels=None):
    pixels = np.zeros((*size, 3), np.uint8)
    for (left, top, right, bottom), label in zip(boxes, labels or [0] * len(boxes)):
        pixels[top:bottom, left:right, label] = 255
    return pixels


def noisy():
    model = toy.model(classes=3, min_size=64, max_size=64, fcos={"score_threshold": 0.0, "max_detections": 20})
    model.head.regression_head.bbox_reg.bias.detach().fill_(2)
    return model


@pytest.mark.parametrize("size", [(1, 1), (100, 100), (101, 99), (30, 700), (650, 3700)])
def test_each_levels_cores_cover_the_image_once_and_the_last_tile_holds_all_of_it(size):
    tiles = plan_tiles(torch.tensor(size), TILE, 50)
    for span in tiles.spans.unique():
        cores = tiles.cores[tiles.spans == span]
        assert (cores[:, 2:] - cores[:, :2]).prod(1).sum() == size[0] * size[1]
        assert torch.equal(box_iou(cores, cores) > 0, torch.eye(len(cores), dtype=torch.bool))
    assert tiles.windows[-1].tolist() == [0, 0, size[1], size[0]]
    assert 1 <= tiles.sizes.min() <= tiles.sizes.max() <= 50
    centres = (tiles.windows[:, :2] + tiles.windows[:, 2:]) / 2
    parents = tiles.windows[tiles.parents]
    assert ((parents[:, :2] <= centres) & (centres <= parents[:, 2:])).all()


@pytest.mark.parametrize("seed", range(12))
def test_every_object_is_found_once_and_whole_wherever_the_seams_fall(seed):
    random = np.random.default_rng(seed)
    size = random.integers(150, 520, 2)
    boxes = []
    for _ in range(60):
        sides = random.integers(4, random.choice([20, 48, 140]), 2)
        corner = random.integers(size[::-1] - sides + 1)
        box = np.concatenate([corner, corner + sides])
        if not any((box[:2] < other[2:] + 12).all() and (other[:2] < box[2:] + 12).all() for other in boxes):
            boxes.append(box)
    labels = random.integers(2, size=len(boxes)).tolist()
    [result] = tridet.detect(perfect(), painted(size, boxes, labels), tile_size=TILE)
    iou = box_iou(torch.tensor(np.array(boxes)).float(), result["boxes"])
    assert len(result["boxes"]) == len(boxes)
    assert iou.amax(1).min() > 0.99
    assert result["labels"][iou.argmax(1)].tolist() == labels


def test_an_object_of_many_tiles_is_found_by_a_model_that_cannot_see_it_in_any():
    model = perfect(sees=lambda width, height: 25 < min(width, height) <= max(width, height) < 70 and width == height)
    [result] = tridet.detect(model, painted((1500, 1500), [(300, 450, 1200, 1350)]), tile_size=TILE)
    assert [300, 450, 1200, 1350] in result["boxes"].round().tolist()


def test_the_cap_is_per_tile_and_the_network_sees_only_batches_of_tiles():
    boxes = [(x, y, x + 5, y + 5) for x in range(3, 400, 40) for y in range(3, 400, 40)]
    model = perfect(limit=12, sees=lambda width, height: width > 2)
    [result] = tridet.detect(model, painted((400, 400), boxes), tile_size=TILE, batch_size=8)
    assert sorted(map(tuple, result["boxes"].tolist())) == boxes
    assert model.batches == [(8, 3, 128, 128)] * 3 + [(2, 3, 128, 128)]
    with pytest.warns(UserWarning, match="an image has 6 detections in one tile"):
        tridet.detect(perfect(limit=6), painted((400, 400), boxes), tile_size=TILE)


def test_a_captured_model_gets_one_shape(monkeypatch):
    monkeypatch.setattr(running, "InferenceStep", lambda model, **_: model.predict)
    model = perfect()
    [result] = tridet.detect(model, painted((40, 250), [(70, 5, 110, 30)]), tile_size=TILE, capture=True, batch_size=3)
    assert set(model.batches) == {(3, 3, 128, 128)}
    assert result["boxes"].tolist() == [[70, 5, 110, 30]]


def test_files_arrays_and_predict_agree_and_the_checkpoint_keeps_its_tiles(tmp_path, capsys):
    model = noisy()
    pixels = np.random.default_rng(0).integers(0, 256, (300, 400, 3), dtype=np.uint8)
    Image.fromarray(pixels).save(tmp_path / "a.png")
    [expected] = tridet.detect(model, pixels, tile_size=128, batch_size=1)
    assert len(expected["boxes"]) > model.config.max_detections
    [from_file] = tridet.detect(model, tmp_path / "a.png", tile_size=128, workers=1)
    torch.testing.assert_close(from_file["boxes"], expected["boxes"], atol=1e-3, rtol=0)

    def predict(*flags):
        words = ["predict", "--checkpoint", tmp_path, "--out", tmp_path / "out", tmp_path / "a.png", "--no-draw"]
        assert main([*map(str, words), "--min-score", "0", *flags]) == 0
        return len(json.loads((tmp_path / "out" / "detections.json").read_text())), capsys.readouterr().err

    tridet.save(model, tmp_path / "model.safetensors")
    assert "400x300 is far larger than the model's input" in predict()[1]
    model.config = model.config.with_options({"tile_size": 128, "trained_size": (128, 128)})
    tridet.save(model, tmp_path / "model.safetensors")
    count, notes = predict()
    assert count == len(expected["boxes"])
    assert "far larger" not in notes
    count, notes = predict("--tile-size", "0")
    assert count == 20
    assert "those of about 128x128 that the model learned from" in notes


def test_a_model_that_learned_from_crops_keeps_their_scale_in_other_tiles():
    model = toy.model(min_size=64, max_size=64, tile_size=128, trained_size=(128, 128))
    assert input_side(running.Runner(model, tile_size=512).config) == 256
    assert input_side(running.Runner(toy.model(min_size=800, max_size=1333), tile_size=640).config) == 1067
    for tile_size in (-1, 5, 10**6):
        with pytest.raises(ValueError, match="tile_size"):
            tridet.detect(model, np.zeros((9, 9, 3), np.uint8), tile_size=tile_size)


def test_nms_across_classes_is_torchvisions_plain_nms():
    model = noisy().eval()
    pixels = np.random.default_rng(0).integers(0, 256, (64, 64, 3), dtype=np.uint8)
    with torch.no_grad():
        boxes, scores, labels = (field[0] for field in model.candidates(Batch.from_lists([read_as_tensor(pixels)])))
    kept = nms(boxes, scores, model.config.nms_threshold)
    kept = kept[scores[kept] > 0][:20]
    [result] = tridet.detect(model, pixels, agnostic_nms=True)
    torch.testing.assert_close(result["boxes"], boxes[kept])
    assert torch.equal(result["labels"], labels[kept])
    assert not torch.equal(result["boxes"], tridet.detect(model, pixels)[0]["boxes"])

    [tiled] = tridet.detect(model, np.tile(pixels, (3, 3, 1)), agnostic_nms=True, tile_size=64)
    assert box_iou(tiled["boxes"], tiled["boxes"]).triu(1).max() <= model.config.nms_threshold


def read_as_tensor(pixels):
    return torch.from_numpy(pixels).permute(2, 0, 1)


@pytest.mark.parametrize(("name", "options"), [("a.png", {}), ("a.tif", {}), ("b.tif", {"compression": "tiff_lzw"})])
def test_pillows_limit_on_pixels_neither_applies_nor_changes(name, options, tmp_path, monkeypatch):
    pixels = np.random.default_rng(0).integers(0, 256, (90, 50, 3), dtype=np.uint8)
    Image.fromarray(pixels).save(tmp_path / name, **options)
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 1000)
    monkeypatch.setattr("tridet.data.pixels._STRIP_PIXELS", 400)
    assert torch.equal(read_image(tmp_path / name), read_as_tensor(pixels))
    assert Image.MAX_IMAGE_PIXELS == 1000
