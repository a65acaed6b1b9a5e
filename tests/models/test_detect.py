"""`detect` on images in memory and on streams, against `detect` on files."""

import io
import itertools

import numpy as np
import pytest
import torch
from PIL import ExifTags, Image

import tridet
from tests.support import toy
from tridet.diagnostics.agreement import assert_agree


@pytest.fixture
def model():
    model = toy.model(min_size=40, max_size=80, fcos={"score_threshold": 0.0, "max_detections": 5})
    model.head.regression_head.bbox_reg.bias.detach().fill_(2)
    return model


def noise(*shape):
    return np.random.default_rng(shape).integers(0, 256, shape, dtype=np.uint8)


def assert_same(actual, expected):
    assert len(actual) == len(expected) > 0
    for found, wanted in zip(actual, expected):
        assert len(wanted["names"]) > 0
        assert found["names"] == wanted["names"]
        assert_agree(found["boxes"], wanted["boxes"])
        assert_agree(found["scores"], wanted["scores"])


def test_every_form_of_an_image_gives_what_its_file_does(model, tmp_path):
    pixels = noise(50, 70, 3)
    Image.fromarray(pixels).save(tmp_path / "a.png")
    expected = tridet.detect(model, tmp_path / "a.png")
    tensor = torch.from_numpy(pixels).permute(2, 0, 1)
    opaque = np.dstack([pixels, np.full((50, 70), 255, np.uint8)])
    from_bgr = pixels[..., ::-1].copy()[..., ::-1]
    forms = [Image.open(tmp_path / "a.png"), pixels, pixels / 255, opaque, from_bgr, tensor, tensor / 255]
    for form in forms:
        assert_same(tridet.detect(model, form), expected)
    mixed = tridet.detect(model, [*forms, tmp_path])
    assert_same(mixed, expected * 8)
    assert [found["file"] for found in mixed] == [None] * 7 + [tmp_path / "a.png"]
    assert_same(tridet.detect(model, torch.stack([tensor, tensor])), expected * 2)
    assert_same(tridet.detect(model, pixels[..., 0]), tridet.detect(model, pixels[..., :1].repeat(3, 2)))
    assert tridet.detect(model, []) == []


def test_a_stream_of_files_of_mixed_shapes_gives_the_list_in_order(model, tmp_path):
    turned = Image.Exif()
    turned[ExifTags.Base.Orientation] = 6
    for index, size in enumerate([(40, 80), (41, 80), (90, 40), (320, 400), (40, 80)]):
        Image.fromarray(noise(*size, 3)).save(tmp_path / f"{index}.jpg", exif=turned if index == 4 else b"")
    expected = tridet.detect(model, tmp_path)
    streamed = list(tridet.detect(model, tmp_path, stream=True))
    assert_same(streamed, expected)
    assert [found["file"] for found in streamed] == [found["file"] for found in expected]
    assert_same(tridet.detect(model, Image.open(tmp_path / "4.jpg")), expected[4:])


def test_a_file_that_is_named_twice_has_two_results(model, tmp_path):
    files = [tmp_path / name for name in ("b.png", "a.png", "b.png", "a.png")]
    Image.fromarray(noise(40, 60, 3)).save(files[0])
    Image.fromarray(noise(60, 40, 3)).save(files[1])
    found = tridet.detect(model, files)
    assert [own["file"] for own in found] == files
    assert_same(found, tridet.detect(model, map(Image.open, files)))


def test_white_may_be_a_rounding_error_above_one(model):
    white = np.full((40, 60, 3), 255, np.uint8)
    assert_same(tridet.detect(model, torch.full((3, 40, 60), 1 + 2**-23)), tridet.detect(model, white))


def test_other_mistakes_are_named_before_any_image_is_read(model):
    with pytest.raises(TypeError, match=r"tridet\.load.*got str"):
        tridet.detect("run", "absent.jpg")
    for min_score in (None, 50, float("nan")):
        with pytest.raises(ValueError, match="min_score must be from 0 to 1"):
            tridet.detect(model, "absent.jpg", min_score)
    model.class_names = ("background", *map(str, range(model.config.num_classes)))
    with pytest.raises(ValueError, match="class_names"):
        tridet.detect(model, "absent.jpg")


@pytest.mark.parametrize("batch_size", [1, 3])
def test_an_endless_camera_that_reuses_its_buffer_is_read_one_batch_at_a_time(model, batch_size):
    frames = noise(4, 40, 60, 3)
    numbers = itertools.count()

    def camera():
        buffer = frames[0].copy()
        for number in numbers:
            buffer[:] = frames[number % 4]
            yield buffer

    stream = tridet.detect(model, camera(), stream=True, batch_size=batch_size)
    assert_same(list(itertools.islice(stream, 3)), tridet.detect(model, frames[:3]))
    assert next(numbers) == 3


@pytest.mark.parametrize(
    ("image", "message"),
    [
        (np.zeros((3, 20, 30), np.uint8), r"\[H, W, C\]"),
        (torch.zeros(20, 30, 3), r"\[C, H, W\]"),
        (np.full((20, 30, 3), 255.0), "floats from 0 to 1, and these run from 255 to 255"),
        (np.full((20, 30, 3), -0.01), "floats from 0 to 1"),
        (io.BytesIO(), "got BytesIO"),
        ("", "path is empty"),
        (torch.full((3, 20, 30), torch.nan), "floats from 0 to 1"),
        (np.zeros((20, 30, 3), np.int64), "int64"),
        (np.zeros((0, 30, 3), np.uint8), "no pixels"),
        (b"\xff\xd8", "got bytes"),
        (None, "got NoneType"),
    ],
)
def test_what_is_no_image_is_refused(model, image, message):
    with pytest.raises((ValueError, TypeError), match=message):
        tridet.detect(model, image)


def test_16_bit_images_are_scaled_as_the_model_says(model, tmp_path):
    pixels = noise(50, 70)
    values = 30000 + 2 * pixels.astype(np.uint16)
    Image.fromarray(values).save(tmp_path / "a.png")
    expected = tridet.detect(model, pixels)
    assert_same(tridet.detect(model, values, pixel_range=(30000, 30510)), expected)
    model.config = model.config.with_options({"pixel_range": (30000, 30510)})
    for form in (tmp_path / "a.png", iter([tmp_path / "a.png"]), Image.open(tmp_path / "a.png"), values):
        assert_same(tridet.detect(model, form), expected)


@pytest.mark.filterwarnings("error")
def test_a_cap_that_cuts_off_confident_boxes_says_so(model):
    image = noise(40, 60, 3)
    weakest = tridet.detect(model, image)[0]["scores"].min().item()
    model.threshold = weakest / 2
    with pytest.warns(UserWarning, match="5 detections.*max_detections"):
        tridet.detect(model, image)
    assert len(tridet.detect(model, image, max_detections=7)[0]["scores"]) == 7
