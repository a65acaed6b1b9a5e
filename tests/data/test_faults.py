"""Labels and images as people really have them."""

import json

import numpy as np
import pytest
import torch
from PIL import Image

from tests.support.datasets import coco, coco_of, each, objects_of, scenes, voc, write, yolo
from tridet import ops
from tridet.core.structures import IGNORED
from tridet.data import DataError, TrainLoader, errors, load_dataset, read_image

FORMS = {
    "coco": {"labels.json": json.dumps(coco(), indent=1)},
    "voc": each("abc", "{}.xml", voc),
    "yolo": {**each("abc", "{}.txt", yolo), "classes.txt": "cat\ndog\n"},
}


def split_of(tmp_path, content):
    return load_dataset(write(tmp_path, {"labels.json": content})).split()


def first_batch(root, **options):
    loader = TrainLoader(load_dataset(root).split(), **{"batch_size": 1, "min_size": 40, "max_size": 80, **options})
    return next(loader.batches(0, 1)).batch


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(
    "save", [lambda t: "\ufeff" + t, lambda t: t.replace("\n", "\r\n"), lambda t: t + "\n\n", str.strip]
)
def test_editors_change_nothing(tmp_path, form, save):
    root = write(tmp_path, each("abc", "{}.jpg") | {name: save(text) for name, text in FORMS[form].items()})
    assert objects_of(load_dataset(root).split()) == scenes("abc")


def test_ids_and_numbers_in_any_spelling(tmp_path):
    content = coco_of([[["4", "4", "9", "9"]], [[1, 2, 3, 4]]])
    content["annotations"][0]["image_id"] = "1"
    content["images"][1]["id"] = content["annotations"][1]["image_id"] = "img7"
    split = split_of(tmp_path, content)
    assert split.boxes.tolist() == [[4, 4, 13, 13], [1, 2, 4, 6]]
    assert (split.areas.tolist(), split.crowd.any(), split.image_id(1)) == ([81, 12], False, "img7")


def test_category_zero_is_a_class(tmp_path):
    split = split_of(tmp_path, coco(first_id=0, first_category=0))
    assert (split.category_ids, objects_of(split)) == ((0, 1), scenes("abc"))


def test_empty_boxes_are_dropped_and_overhanging_ones_clipped(tmp_path):
    dataset = load_dataset(write(tmp_path, {"labels.json": coco_of([[[5, 5, 0, 9], [70, -4, 20, 14], [90, 0, 5, 5]]])}))
    assert dataset.split().boxes.tolist() == [[70, 0, 80, 10]]
    assert "dropped 2 empty boxes" in dataset.notes[-2]
    assert "clipped 1 overhanging box" in dataset.notes[-1]


@pytest.mark.parametrize(
    "box",
    [[1, 1, float("nan"), 5], [1, 1, -3, 5], [1, 1, 5], ["a", 1, 5, 5], {"bbox": [1, 1, 5, 5], "category_id": -1}],
)
def test_a_bad_label_is_refused_and_names_its_image(tmp_path, box):
    with pytest.raises(DataError, match=r"labels\.json.*2\.jpg"):
        split_of(tmp_path, coco_of([[[1, 1, 5, 5]], [box]]))


@pytest.mark.parametrize(
    ("name", "text"), [("b.txt", "0 0.5 0.5\n"), ("b.txt", "-1 .5 .5 .1 .1"), ("b.xml", "<annotation><obj")]
)
def test_a_malformed_file_is_named(tmp_path, name, text):
    root = write(tmp_path, each("abc", "{}.jpg") | FORMS["yolo" if name.endswith("txt") else "voc"] | {name: text})
    with pytest.raises(DataError, match=name):
        load_dataset(root)


def test_missing_and_cut_images_are_found_before_the_first_batch(tmp_path):
    root = write(tmp_path, each("ab", "{}.jpg") | FORMS["coco"])
    with pytest.raises(DataError, match=r"c\.jpg is missing"):
        first_batch(root)
    write(root, {"c.jpg": (root / "a.jpg").read_bytes()[:-50]})
    with pytest.raises(DataError, match=r"c\.jpg"):
        first_batch(root)


def test_crowds_are_regions_to_ignore_and_an_empty_image_is_background(tmp_path):
    crowds = [{"bbox": [index, 4, 20, 10], "iscrowd": 1} for index in range(9)]
    content = coco_of([crowds, [], [[2, 2, 9, 9]]])
    batch = first_batch(write(tmp_path, each("123", "{}.jpg") | {"labels.json": content}), batch_size=3)
    assert sorted(target["labels"].tolist() for target in batch.targets.to_list()) == [[], [IGNORED] * 9, [0]]


def test_a_difficult_box_is_trained_as_neither_object_nor_background(tmp_path):
    write(tmp_path, {"a.jpg": None, "a.xml": voc("a").replace("dog</name><difficult>0", "dog</name><difficult>1")})
    seen = set()
    for seed in range(4):
        targets = first_batch(tmp_path, seed=seed, min_size=80, max_size=160).targets
        assert targets.labels[0, : targets.counts[0]].tolist() == [0, IGNORED]
        x1, y1, x2, y2 = region = tuple(targets.boxes[0, 1].int().tolist())
        seen.add(region)
        labels = ops.fcos_assign(targets, [(10, 20)], [8], ops.FCOSConfig.paper()).labels.view(10, 20)
        assert (labels[y1 // 8 + 1 : y2 // 8, x1 // 8 : x2 // 8] == IGNORED).all()
    assert seen == {(80, 20, 160, 80), (0, 20, 80, 80)}  # doubled, and flipped or not


@pytest.mark.parametrize(
    ("mode", "name", "orientation"), [("RGB", "1.jpg", 6), ("RGBA", "1.png", 1), ("CMYK", "1.jpg", 1)]
)
def test_images_are_upright_rgb_that_matches_the_labels(tmp_path, mode, name, orientation):
    upright, exif = Image.new("RGB", (80, 40)), Image.Exif()
    upright.paste((255, 0, 0), (8, 8, 32, 24))
    exif[274] = orientation
    stored = upright.transpose(Image.Transpose.ROTATE_90) if orientation == 6 else upright
    stored.convert(mode).save(tmp_path / name, exif=exif, quality=100, subsampling=0)
    assert (read_image(tmp_path / name).int() - torch.from_numpy(np.array(upright)).permute(2, 0, 1)).abs().max() < 8
    write(tmp_path, {"labels.json": coco_of([[[8, 8, 24, 16]]])})
    for seed in range(4):  # flipped or not
        batch = first_batch(tmp_path, seed=seed, min_size=80, max_size=160)
        y, x = (batch.images[0, 0] > 128).nonzero().unbind(1)
        assert batch.targets.boxes[0, 0].tolist() == [x.min(), y.min(), x.max() + 1, y.max() + 1]


def test_input_past_a_limit_is_refused(tmp_path):
    with pytest.raises(DataError, match="400,000,000 pixels"):
        split_of(tmp_path, coco_of([[]], size=(20_001, 20_000)))
    with pytest.raises(DataError, match="limit is 10,000"):
        split_of(tmp_path, coco_of([[[1, 1, 5, 5]] * 10_001]))
    with (tmp_path / "labels.json").open("wb") as file:
        file.truncate(errors.MAX_JSON_BYTES + 1)
    with pytest.raises(DataError, match="the limit for such a file"):
        load_dataset(tmp_path)
