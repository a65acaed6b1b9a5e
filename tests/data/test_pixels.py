"""An image gives the same pixels in every form, or an error that names the cause."""

import io
import struct
import tracemalloc
import zlib

import numpy as np
import pytest
import torch
from PIL import Image, ImageSequence

from tests.support.datasets import each, write, yolo
from tridet import data
from tridet.data import DataError, load_dataset, measure_pixel_range, read_image
from tridet.data.loading.frames import each_image
from tridet.data.pixels import extremes, rgb_of_deep

PHOTO = np.random.default_rng(0).integers(0, 256, (10, 20, 3), np.uint8).repeat(4, 0).repeat(4, 1)
INFRARED = np.random.default_rng(1).integers(0, 256, (40, 80), np.uint8)


def png(values):
    """16-bit colour, which Pillow cannot write."""
    rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in values)
    header = struct.pack(">IIBBBBB", values.shape[1], values.shape[0], 16, 2, 0, 0, 0)
    chunks = (b"IHDR" + header, b"IDAT" + zlib.compress(rows), b"IEND")
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk)) for chunk in chunks
    )


def tiff(values):
    """One strip of [H, W, bands] values."""
    height, width, bands = values.shape
    tags = {256: width, 257: height, 258: 8 * values.itemsize, 259: 1, 262: 2, 273: 8, 277: bands, 279: values.nbytes}
    entries = b"".join(struct.pack("<HHII", tag, 4, 1, value) for tag, value in tags.items())
    directory = struct.pack("<H", len(tags)) + entries + bytes(4)
    return b"II*\0" + struct.pack("<I", 8 + values.nbytes) + values.tobytes() + directory


def ppm(values, limit=65535):
    return b"P6 %d %d %d\n" % (values.shape[1], values.shape[0], limit) + values.astype(">u2").tobytes()


def plain_ppm(values):
    return b"P3 %d %d 65535\n" % (values.shape[1], values.shape[0]) + " ".join(map(str, values.flat)).encode()


def pixels_of(source, pixel_range="bit_depth"):
    [image] = each_image([source], pixel_range)
    return (
        np.array(image) if isinstance(image, Image.Image) else read_image(image, pixel_range).permute(1, 2, 0).numpy()
    )


def deep(pixels, bits):
    return (pixels / 255 * (2**bits - 1)).round().astype(np.uint16)


@pytest.mark.parametrize("pixel_range", ["bit_depth", (0, 4095)])
@pytest.mark.parametrize("encode", [png, tiff, ppm, plain_ppm, lambda values: ppm(values, 4095)])
def test_a_12_bit_photo_is_the_same_in_every_form(tmp_path, encode, pixel_range):
    values = deep(PHOTO, 12)
    file = tmp_path / "a.png"
    file.write_bytes(encode(values))
    with Image.open(file) as opened, Image.open(file) as loaded:
        loaded.load()
        in_memory = Image.open(io.BytesIO(file.read_bytes()))
        for form in (file, opened, opened, loaded, in_memory, values, torch.from_numpy(values).permute(2, 0, 1)):
            assert np.array_equal(pixels_of(form, pixel_range), PHOTO)


def test_an_image_that_was_changed_after_loading_is_not_read_from_its_file_again(tmp_path):
    with Image.open(write(tmp_path, {"a.png": png(deep(PHOTO, 16))}) / "a.png") as image:
        image.paste("red", (0, 0, 80, 40))
        assert (pixels_of(image) == (255, 0, 0)).all()


@pytest.mark.parametrize("bits", [8, 10, 12, 14, 16])
def test_a_hot_pixel_changes_no_other(bits):
    values = deep(PHOTO, bits)
    values[0, 0] = 65535
    assert np.array_equal(pixels_of(values)[1:], PHOTO[1:])


def test_noise_stays_noise_unless_the_model_learned_from_stretched_images():
    noise = np.random.default_rng(0).integers(61, 80, (40, 80, 3), np.uint8)
    assert np.array_equal(pixels_of(deep(noise, 16)), noise)
    assert np.array_equal(pixels_of(deep(noise, 16), "stretch"), ((noise - 61) * (255 / 18)).round())


@pytest.fixture
def thermal(tmp_path):
    """Frames of 30,000 with a hot pixel. Frame a has an object of 30,510, b one of 30,100, and c none."""
    for name, warmth in zip("abc", (510, 100, 0)):
        values = np.full((40, 80), 30000, np.uint16)
        values[5:8, 5:8] += warmth
        values[20, 20] = 65535
        Image.fromarray(values).save(tmp_path / f"{name}.png")
    return load_dataset(write(tmp_path, each("ab", "{}.txt", yolo))).split()


@pytest.mark.parametrize("transforms", [None, lambda image, target: (image, target)])
def test_all_images_of_a_data_set_are_scaled_alike(thermal, transforms):
    sizes = {"batch_size": 3, "min_size": 40, "max_size": 80}
    training = data.TrainLoader(thermal, flip=False, transforms=transforms, **sizes)
    assert training.pixel_range == (30000, 30510)
    for loaded in (*training.batches(0, 1), *data.EvalLoader(thermal, **sizes)):
        images = loaded.batch.images[loaded.indices.argsort()]
        assert images[:, 0, 6, 6].tolist() == [255, 50, 0]
        assert not images[:, :, 30].any()


@pytest.mark.parametrize("pixel_range", [(0, 10), (30000, 30510)])
def test_an_image_outside_the_range_does_not_turn_blank_in_silence(pixel_range):
    with pytest.warns(UserWarning, match="outside the values {} to {}".format(*pixel_range)):
        pixels_of(deep(PHOTO, 12), pixel_range)


def test_an_earlier_range_stays_while_it_fits(thermal):
    assert measure_pixel_range(thermal, (29900, 30500)) == (29900, 30500)
    for earlier in ((0, 4095), (0, 65535), (30000, 30200), "stretch"):
        assert measure_pixel_range(thermal, earlier) == (30000, 30510)


@pytest.mark.parametrize("suffix", ["tif", "png"])
@pytest.mark.parametrize("fourth", [INFRARED, 0 * INFRARED])
def test_a_fourth_band_that_is_no_mask_hides_nothing(tmp_path, suffix, fourth):
    image = Image.fromarray(np.dstack([PHOTO, fourth]))
    image.save(tmp_path / f"a.{suffix}")
    assert np.array_equal(pixels_of(tmp_path / f"a.{suffix}"), PHOTO)
    assert np.array_equal(pixels_of(image), PHOTO)


def test_an_array_of_four_channels_must_begin_with_its_colours():
    opaque = np.full((40, 80), 255, np.uint8)
    for padding in (opaque, 0 * opaque):
        assert np.array_equal(pixels_of(np.dstack([PHOTO, padding])), PHOTO)
    mask = np.where(INFRARED > 99, opaque, 0)
    assert np.array_equal(pixels_of(np.dstack([PHOTO, mask])), np.where(mask[..., None], PHOTO, 255))
    for channels in ([PHOTO, INFRARED], [opaque, PHOTO], [opaque, mask, mask, mask]):
        for array in (np.dstack(channels), deep(np.dstack(channels), 16)):
            with pytest.raises(DataError, match="4 channels"):
                pixels_of(array)


@pytest.mark.parametrize(("suffix", "mode"), [("png", "RGBA"), ("png", "LA"), ("webp", "RGBA")])
def test_a_translucent_stroke_on_a_clear_ground_stays_visible(tmp_path, suffix, mode):
    stroke = np.zeros((40, 80, 4), np.uint8)
    stroke[5:35, 5:75, 3] = np.linspace(100, 230, 70)
    image = Image.fromarray(stroke).convert(mode)
    image.save(tmp_path / f"a.{suffix}", lossless=True)
    for form in (tmp_path / f"a.{suffix}", image):
        assert np.array_equal(pixels_of(form), 255 - stroke[..., [3, 3, 3]])


@pytest.mark.parametrize("bits", [8, 16])
def test_an_infrared_band_with_a_border_of_no_data_hides_nothing(tmp_path, bits):
    bands = np.dstack([PHOTO, INFRARED * (np.arange(80) > 20)])
    write(tmp_path, {"a.tif": tiff(bands if bits == 8 else deep(bands, 16))})
    assert np.array_equal(pixels_of(tmp_path / "a.tif"), PHOTO)


def frames(file):
    first, *others = (Image.new("RGB", (80, 40), (level,) * 3) for level in (50, 100, 200))
    first.save(file, save_all=True, append_images=others, lossless=True)
    return file


def test_pages_are_refused(tmp_path):
    with Image.open(frames(tmp_path / "a.tif")) as image:
        for form in (tmp_path / "a.tif", image):
            with pytest.raises(DataError, match=r"a\.tif has several pages"):
                pixels_of(form)


@pytest.mark.parametrize("suffix", ["png", "gif", "webp"])
def test_an_animation_is_its_first_frame_and_is_named(tmp_path, suffix):
    file = frames(tmp_path / f"a.{suffix}")
    [note] = data.check_images(load_dataset(write(tmp_path, each("a", "{}.txt", yolo))).split())
    assert f"animations, such as {file}" in note
    with Image.open(file) as image:
        for form in (file, image):
            with pytest.warns(UserWarning, match="only its first frame"):
                assert (pixels_of(form) == 50).all()


def test_a_phones_mpo_is_one_photo(tmp_path):
    file = frames(tmp_path / "a.mpo").rename(tmp_path / "a.jpg")
    assert data.check_images(load_dataset(write(tmp_path, each("a", "{}.txt", yolo))).split()) == []
    assert (pixels_of(file) == 50).all()


@pytest.mark.parametrize("suffix", ["tif", "png", "gif", "webp"])
def test_frames_can_be_given_one_by_one(tmp_path, suffix):
    with Image.open(frames(tmp_path / f"a.{suffix}")) as image:
        assert [page.getpixel((0, 0))[0] for page in each_image(ImageSequence.Iterator(image))] == [50, 100, 200]


def test_an_overview_is_no_page(tmp_path):
    overview = Image.new("RGB", (8, 4))
    overview.encoderinfo = {"tiffinfo": {254: 1}}
    Image.fromarray(PHOTO).save(tmp_path / "a.tif", save_all=True, append_images=[overview])
    assert np.array_equal(pixels_of(tmp_path / "a.tif"), PHOTO)


def test_a_tiff_of_five_bands_is_refused_for_its_bands(tmp_path):
    with pytest.raises(DataError, match="5 bands of 8 bits"):
        read_image(write(tmp_path, {"a.tif": tiff(np.zeros((4, 8, 5), np.uint8))}) / "a.tif")


def test_deep_values_are_converted_in_strips_with_no_copy_of_the_image(monkeypatch):
    monkeypatch.setattr("tridet.data.pixels._STRIP_PIXELS", 1000)
    values = np.random.default_rng(0).integers(1000, 2000, (200, 300, 3), np.uint16)
    values[2:4, :2], values[-2:, -2:] = 4095, 7  # the first lies across two strips
    assert extremes(values) == (7, 4095)
    tracemalloc.start()
    try:
        image = rgb_of_deep(values, "bit_depth")
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert np.abs(np.asarray(image) - values / 4095 * 255).max() < 0.501
    assert peak < values.nbytes
