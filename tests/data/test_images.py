"""Pixels that can be misread, and images that cannot be read."""

import io

import numpy as np
import pytest
import torch
from PIL import Image

from tests.support.datasets import coco, each, objects_of, scenes, write, yolo
from tridet import data
from tridet.data import DataError, check_images, drawing, find_images, load_dataset, read_image


def jpeg(**options):
    content = io.BytesIO()
    Image.fromarray(np.random.default_rng(0).integers(0, 255, (40, 80, 3), np.uint8)).save(content, "JPEG", **options)
    return content.getvalue()


@pytest.mark.parametrize("options", [{}, {"progressive": True}])
def test_a_jpeg_without_its_last_bytes_is_read_with_a_note(tmp_path, options):
    write(tmp_path, {"labels.json": coco("ab"), "a.jpg": jpeg(**options)[:-20], "b.jpg": jpeg(**options)})
    (note,) = check_images(load_dataset(tmp_path).split())
    assert note.endswith("a.jpg")
    assert torch.equal(read_image(tmp_path / "a.jpg")[:, :24], read_image(tmp_path / "b.jpg")[:, :24])


@pytest.mark.parametrize("suffix", ["jpg", "png", "bmp", "tif", "webp", "gif"])
def test_half_an_image_is_refused(tmp_path, suffix):
    file = tmp_path / f"a.{suffix}"
    Image.open(io.BytesIO(jpeg())).save(file)
    file.write_bytes(file.read_bytes()[: file.stat().st_size // 2])
    with pytest.raises(DataError, match=file.name):
        check_images(load_dataset(write(tmp_path, {"labels.json": coco("a", file.name)})).split())


@pytest.mark.parametrize("form", ["coco", "yolo"])
def test_one_error_names_every_bad_image_and_they_can_be_skipped(tmp_path, form):
    files = {"train/a.jpg": None, "train/b.jpg": jpeg()[:1000], "val/a.jpg": None, "val/b.jpg": b"<html>"}
    for role in ("train", "val"):
        files |= {f"{role}/l.json": coco()} if form == "coco" else each("abc", role + "/{}.txt", yolo)
    write(tmp_path, files | {"classes.txt": "cat\ndog"})
    with pytest.raises(DataError, match=r"4 images .*train/b\.jpg.*train/c\.jpg.*val/b\.jpg.*val/c\.jpg.*--skip-unr"):
        check_images(*load_dataset(tmp_path).splits.values())
    dataset = load_dataset(tmp_path, skip_unreadable=True)
    assert [objects_of(split) for split in dataset.splits.values()] == [scenes("a")] * 2
    assert "left out: 4 images" in dataset.notes[-1]


def test_photos_that_cannot_be_used_are_named_and_the_rest_are_found(tmp_path):
    files = {"a.jpg": None, "b.jpg": jpeg()[:1000], "c.HEIC": b"x", "d.heic": b"x"}
    found = find_images(write(tmp_path, files))
    assert list(found.split.files) == [str(tmp_path / "a.jpg")]
    assert ["b.jpg" in message for message in found.unreadable] == [True]
    assert found.notes[0].startswith("2 photos cannot be decoded")


@pytest.mark.parametrize("name", ["猫", "बिल्ली", "แมว"])
def test_a_name_that_no_font_has_is_drawn_as_its_number(name, monkeypatch):
    def drawn(classes):
        box = torch.tensor([[5, 20, 50, 50]])
        return data.draw_detections(Image.new("RGB", (99, 60)), box, torch.tensor([1]), classes=classes)

    only_dejavu = drawing._font_files()[:1]
    monkeypatch.setattr(drawing, "_font_files", lambda: only_dejavu)
    monkeypatch.setattr(drawing, "legible", drawing.legible.__wrapped__)
    assert drawn(["", name]) == drawn(["", "1"]) != drawn(["", "кот"])


def test_a_name_is_drawn_in_the_first_font_that_has_it(monkeypatch):
    from matplotlib import get_data_path

    fonts = [f"{get_data_path()}/fonts/ttf/{name}.ttf" for name in ("cmr10", "DejaVuSerif")]
    monkeypatch.setattr(drawing, "_font_files", lambda: fonts)
    assert drawing.legible.__wrapped__("кот", 3) == ("кот", fonts[1])


def test_an_image_that_was_resized_after_it_was_labelled_is_refused(tmp_path):
    Image.new("RGB", (40, 20)).save(write(tmp_path, {"labels.json": coco("a")}) / "a.jpg")
    with pytest.raises(DataError, match=r"a\.jpg is 40x20 pixels, but its labels say 80x40"):
        check_images(load_dataset(tmp_path).split())
