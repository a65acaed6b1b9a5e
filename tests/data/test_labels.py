"""Labels that can be misread."""

import numpy as np
import pytest

from tests.support.datasets import coco, coco_of, each, voc, write
from tridet.data import DataError, load_dataset

BOX = "0 .375 .5 .5 .5"  # [10, 10, 50, 30]


ROTATION = "<attributes><attribute><name>rotation</name><value>{}</value></attribute></attributes>"


def yolo_dataset(tmp_path, rows, **files):
    return load_dataset(write(tmp_path, {"a.jpg": None, "a.txt": rows, "classes.txt": "cat\n"} | files))


def coco_dataset(tmp_path, *boxes):
    return load_dataset(write(tmp_path, {"labels.json": coco_of(boxes, (80, 100))}))


@pytest.mark.parametrize("more", ["0.91", "0.91 1", "0.91 37", ".3 .4 2 .4 .5 1", ".3 .4 2 0 0 0 .4 .5 2"])
def test_columns_after_a_box_are_no_polygon(tmp_path, more):
    dataset = yolo_dataset(tmp_path, f"{BOX} {more}")
    assert dataset.split().boxes.tolist() == [[10, 10, 50, 30]]
    assert "more columns" in dataset.notes[0]


@pytest.mark.parametrize(
    "rows",
    [
        "0 .125 .25 .625 .25 .5 .75",
        "0 .5 .25 .625 .5 .25 .75 .125 .5",
        "0 .5 .25 .125 .5 .625 .75\n0 .5 .5 .6 .5 .6 .6 .55 .7 .5 .6",
    ],
)
def test_polygons_give_their_bounds(tmp_path, rows):
    assert yolo_dataset(tmp_path, rows).split().boxes[0].tolist() == [10, 10, 50, 30]


@pytest.mark.parametrize(
    ("line", "box"),
    [("kpt_shape: [2, 2]", [10, 10, 50, 30]), ("task: detect", [10, 10, 50, 30]), ("task: segment", [20, 10, 40, 20])],
)
def test_rows_that_could_be_either_need_a_data_yaml(tmp_path, line, box):
    pytest.importorskip("yaml")
    rows = f"{BOX} .25 .25 .5 .375"
    with pytest.raises(DataError, match=r"a\.txt, line 1: cannot tell .* 'task: segment'"):
        yolo_dataset(tmp_path, rows)
    assert yolo_dataset(tmp_path, rows, **{"data.yaml": f"names: [cat]\n{line}"}).split().boxes.tolist() == [box]


def test_the_same_box_twice_counts_once(tmp_path):
    for dataset in (
        yolo_dataset(tmp_path / "y", f"{BOX}\n{BOX}"),
        coco_dataset(tmp_path / "c", [[10, 10, 40, 20]] * 2),
    ):
        assert dataset.split().boxes.tolist() == [[10, 10, 50, 30]]
        assert "the same box twice" in dataset.notes[-1]


@pytest.mark.parametrize("form", ["coco", "voc"])
def test_two_spellings_are_one_class(tmp_path, form):
    val = coco("c") | {"categories": [{"id": 1, "name": "Cat"}]}
    files = {
        "coco": {"train.json": coco("ab"), "val.json": val},
        "voc": each("ab", "train/{}.xml", voc) | {"val/c.xml": voc("c").replace("cat", "Cat")},
    }
    dataset = load_dataset(write(tmp_path, files[form]))
    assert (dataset.classes, dataset.split("val").labels.tolist()) == (("cat", "dog"), [0])
    assert "'cat' and 'Cat' are read as one" in dataset.notes[-1]


def test_case_tells_classes_apart_in_one_list_and_in_single_letters(tmp_path):
    write(tmp_path, {"coco/l.json": coco_of([[]], classes=["Co", "CO"])})
    write(tmp_path, {"voc/a.xml": voc("a").replace("cat", "k").replace("dog", "K")})
    assert [load_dataset(tmp_path / form).classes for form in ("coco", "voc")] == [("Co", "CO"), ("K", "k")]


def test_a_box_that_cvat_turned_gives_its_bounds(tmp_path):
    boxes = [{"bbox": [20, 35, 60, 10], "attributes": {"rotation": angle}} for angle in (90, 0.0, 45)]
    reach = 35 / np.sqrt(2)
    expected = [[45, 10, 55, 70], [20, 35, 80, 45], [50 - reach, 40 - reach, 50 + reach, 40 + reach]]
    np.testing.assert_allclose(coco_dataset(tmp_path / "coco", boxes).split().boxes, expected, rtol=1e-6)
    turned = "<attributes><attribute><name>rotation</name><value>270.0</value></attribute></attributes></object>"
    write(tmp_path, {"voc/c.xml": voc("c").replace("</object>", turned)})
    assert load_dataset(tmp_path / "voc").split().labelled.tolist() == [[35, 5, 10, 40]]


def test_a_class_of_nothing_but_crowds_is_cvats_masks(tmp_path):
    crowd = {"bbox": [1, 1, 9, 9], "iscrowd": 1}
    boxes = [[2, 2, 9, 9], crowd, crowd | {"category_id": 2}]
    dataset = coco_dataset(tmp_path, boxes)
    assert dataset.split().crowd.tolist() == [False, True, False]
    assert "'dog', is flagged iscrowd" in dataset.notes[-1]
    few_images_to_score = write(tmp_path, {"val.json": coco_of([boxes])}) / "val.json"
    assert load_dataset(few_images_to_score).split().crowd.tolist() == [False, True, True]


@pytest.mark.parametrize(
    "boxes", [[[[0.1, 0.2, 0.3, 0.4], [0, 0.2, 1.0, 0.5]]], [[[0, 0, 1, 1]]], [[[5, 5, 9, 9]], [[0.1, 0.2, 0.3, 0.4]]]]
)
def test_fractions_in_place_of_pixels_are_refused(tmp_path, boxes):
    with pytest.raises(DataError, match="not fractions"):
        coco_dataset(tmp_path, *boxes)


def test_a_coco_polygon_without_a_box_gives_its_bounds(tmp_path):
    polygons = [[10, 10, 30, 15, 20, 30], [40, 12, 50, 12, 45, 20]]
    assert coco_dataset(tmp_path, [{"bbox": [], "segmentation": polygons}]).split().boxes.tolist() == [[10, 10, 50, 30]]


@pytest.mark.parametrize(
    "files",
    [
        {"a.txt": "0 .1 .1 .5 .2 .3 .6\n0 .1 .1 .5 .1 .5 .6 .2 .7"},
        {"l.json": coco_of([[{"bbox": [], "segmentation": [[10, 10, 30, 15, 20, 30]]}]])},
        {"l.json": coco_of([[{"bbox": [20, 15, 30, 10], "attributes": {"rotation": 30}}]])},
        {"a.xml": voc("b").replace("</object>", "<polygon><x1>0</x1><y1>0</y1></polygon></object>")},
        {"a.xml": voc("b").replace("</object>", ROTATION.format(30) + "</object>")},
    ],
)
def test_polygons_and_rotated_boxes_get_a_note(tmp_path, files):
    notes = load_dataset(write(tmp_path, files | {"a.jpg": None})).notes
    assert any("polygons or rotated boxes are read as the upright boxes" in note for note in notes)


def test_a_rotation_of_zero_gets_no_note(tmp_path):
    files = {"a.xml": voc("b").replace("</object>", ROTATION.format(0) + "</object>"), "a.jpg": None}
    assert load_dataset(write(tmp_path, files)).notes == ()
