"""Several data sets as one."""

import shutil

import pytest

from tests.support.datasets import coco, coco_of, each, objects_of, scenes, voc, write
from tridet.data import DataError, load_dataset


def folder(root, name, classes, **images_by_split):
    """Images with one box each, of the classes in turn. Their content is unlike that of any other folder."""
    for split, count in images_by_split.items():
        boxes = [[{"bbox": [0, 0, 9, 9], "category_id": 1 + number % len(classes)}] for number in range(count)]
        images = {f"{name}/{split}/{number}.jpg": None for number in range(1, count + 1)}
        write(root, images | {f"{name}/{split}/labels.json": coco_of(boxes, classes=classes)})
    return root / name


def test_formats_mix_and_each_box_keeps_its_class(tmp_path):
    write(tmp_path, {"x/labels.json": coco("ac", first_category=7)} | each("ac", "x/{}.jpg"))
    write(tmp_path, each("b", "y/{}.xml", voc) | each("b", "y/{}.jpg"))
    dataset = load_dataset([tmp_path / "y", tmp_path / "x"])
    assert objects_of(dataset.split()) == scenes("abc")
    assert (dataset.format, dataset.classes, dataset.category_ids) == ("voc+coco", ("dog", "cat"), (0, 7))
    assert "y lacks the classes ['cat']" in dataset.notes[0]
    assert "3 images" in dataset.describe()[1]


def test_classes_are_matched_by_name_and_ids_stay_distinct(tmp_path):
    paths = [folder(tmp_path, "x", ["cat", "dog"], train=2), folder(tmp_path, "y", ["bird", "Cat"], train=2)]
    split = load_dataset(paths).split()
    assert [split.classes[label] for label in split.labels] == ["cat", "dog", "bird", "cat"]
    assert split.category_ids == (1, 2, 3)
    assert [split.image_id(index) for index in range(4)] == ["x/1", "x/2", "y/1", "y/2"]


@pytest.mark.parametrize("role", ["val", "test"])
def test_no_set_trains_on_what_another_scores(tmp_path, role):
    x, y = (folder(tmp_path, name, ["cat"], train=2, val=1, test=1) for name in "xy")
    shutil.copy(y / role / "1.jpg", x / "train/1.jpg")
    dataset = load_dataset([x, y])
    assert list(dataset.split("train").files) == list(
        map(str, [x / "train/2.jpg", y / "train/1.jpg", y / "train/2.jpg"])
    )
    assert len(dataset.split(role)) == 2


def test_a_set_without_a_validation_split_gives_a_tenth(tmp_path):
    paths = [folder(tmp_path, "x", ["cat"], train=2, val=1), folder(tmp_path, "y", ["dog"], train=20)]
    splits = load_dataset(paths).train_val()
    assert (len(splits.train), splits.val.labels.tolist()) == (20, [0, 1, 1])
    assert set(splits.train.files).isdisjoint(splits.val.files)


@pytest.mark.parametrize(("name", "images", "held_out"), [("cat", 1, 1), ("cat", 3, 1), ("dog", 2, 1), ("dog", 1, 0)])
def test_a_small_set_gives_one_validation_image_unless_a_class_would_go_untrained(tmp_path, name, images, held_out):
    paths = [folder(tmp_path, "x", ["cat"], train=2, val=1), folder(tmp_path, "y", [name], train=images)]
    splits = load_dataset(paths).train_val()
    assert (len(splits.train), len(splits.val)) == (2 + images - held_out, 1 + held_out)
    assert len(set(splits.train.labels)) == len({"cat", name})


def test_a_split_is_read_by_name_from_every_set(tmp_path):
    paths = [folder(tmp_path, name, [name * 2], day=1, night=2) for name in "xy"]
    dataset = load_dataset(paths, train_splits=["day"])
    assert dataset.split("night").labels.tolist() == [0, 0, 1, 1]
    with pytest.raises(DataError, match=r"z: the data set has no split 'day'"):
        load_dataset([*paths, folder(tmp_path, "z", ["cat"], train=1)], train_splits=["day"])


def test_a_set_that_is_given_twice_counts_once(tmp_path):
    path = folder(tmp_path, "x", ["cat"], train=2)
    assert len(load_dataset([path, path / "../x"]).split()) == 2
    with pytest.raises(DataError, match="no data set was given"):
        load_dataset([])
