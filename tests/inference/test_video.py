"""Video through `detect` and `predict`. The clips are written, and the results read, by PyAV alone."""

import json
import signal
import warnings
from fractions import Fraction

import numpy as np
import pytest
import torch

import tridet
from tests.support import toy
from tridet.cli import main, predict_video
from tridet.data.video.reading import Video

av = pytest.importorskip("av")
TIMES = [0, 40, 50, 300, 333, 1000, 1040]  # in milliseconds


@pytest.fixture
def model(tmp_path):
    model = toy.model(classes=2, min_size=32, max_size=64, fcos={"score_threshold": 0.0, "max_detections": 3})
    model.head.regression_head.bbox_reg.bias.detach().fill_(2)
    tridet.save(model, tmp_path / "model.safetensors")
    return model


def picture(number, size=(48, 64)):
    """Red at the top left, on a grey that tells the frame."""
    pixels = np.full((*size, 3), 40 + 20 * (number % 10), np.uint8)
    pixels[:16, :16] = (200, 30, 30)
    return pixels


def clip(path, times=TIMES, size=(48, 64), rotation=0, mirrored=False, codec="libx264", **options):
    with av.open(str(path), "w", container_options=options) as container:
        stream = container.add_stream(codec, rate=25)
        stream.height, stream.width = size
        stream.pix_fmt = "yuv444p" if size[0] % 2 else "yuv420p"
        stream.codec_context.time_base = Fraction(1, 25 if codec == "mpeg4" or path.suffix == ".avi" else 1000)
        if rotation or mirrored:
            stream.set_display_rotation(rotation, hflip=mirrored)
        for number, time in enumerate(times):
            frame = av.VideoFrame.from_ndarray(picture(number, size), format="rgb24")
            frame.pts, frame.time_base = time, Fraction(1, 1000)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


def decoded(path):
    with av.open(str(path)) as container:
        return [(frame.time, frame.to_ndarray(format="rgb24")) for frame in container.decode(video=0)]


def predict(folder, *words):
    return main(list(map(str, ["predict", "--checkpoint", folder, "--out", folder / "out", *words])))


def written(folder, name="clip"):
    lines = (folder / "out" / "videos" / f"{name}.jsonl").read_text().splitlines()
    return list(map(json.loads, lines)), decoded(folder / "out" / "videos" / f"{name}.mp4")


@pytest.mark.parametrize("tile_size", [0, 40])
def test_detect_gives_each_frame_what_its_pixels_give(model, tmp_path, tile_size):
    path = clip(tmp_path / "clip.mp4")
    results = list(tridet.detect(model, path, stream=True, tile_size=tile_size))
    expected = tridet.detect(model, [pixels for _, pixels in decoded(path)], tile_size=tile_size)
    assert [(each["file"], each["frame"], each["time"]) for each in results] == [
        (path, number, time / 1000) for number, time in enumerate(TIMES)
    ]
    assert all(torch.equal(ours["boxes"], theirs["boxes"]) for ours, theirs in zip(results, expected, strict=True))


@pytest.mark.parametrize(("name", "size"), [("clip.mp4", (48, 64)), ("clip.mkv", (45, 63))])
def test_the_drawn_video_keeps_uneven_times_colours_and_odd_sizes(model, tmp_path, name, size):
    assert predict(tmp_path, clip(tmp_path / name, size=size), "--min-score", 1) == 0
    lines, frames = written(tmp_path)
    assert [line["time"] for line in lines] == [time for time, _ in frames] == [time / 1000 for time in TIMES]
    for number, (_, pixels) in enumerate(frames):
        assert pixels.shape[:2] == (size[0] + size[0] % 2, size[1] + size[1] % 2)
        assert np.abs(pixels[[4, 40], [4, 40]].astype(int) - picture(number)[[4, 40], [4, 40]]).max() < 12


def test_predict_writes_what_detect_finds_and_draws_it(model, tmp_path):
    path = clip(tmp_path / "clip.mp4", TIMES[:2])
    assert predict(tmp_path, path, "--min-score", 0) == 0
    lines, frames = written(tmp_path)
    for line, result in zip(lines, tridet.detect(model, path), strict=True):
        assert [each["score"] for each in line["detections"]] == pytest.approx(result["scores"].tolist())
        assert line["detections"][0]["bbox"][:2] == pytest.approx(result["boxes"][0, :2].tolist())
    assert np.abs(frames[0][1].astype(int) - picture(0)).max() > 80


@pytest.mark.parametrize("mirrored", [False, True])
@pytest.mark.parametrize("rotation", [0, 90, 180, -90])
def test_frames_are_turned_as_a_player_shows_them(tmp_path, rotation, mirrored):
    path = clip(tmp_path / "clip.mp4", [0], rotation=rotation, mirrored=mirrored)
    expected = np.rot90(decoded(path)[0][1], rotation // 90)  # anticlockwise, and then mirrored
    [frame] = Video(path).frames()
    assert np.array_equal(frame.image, expected[:, ::-1] if mirrored else expected)


@pytest.mark.parametrize(("name", "codec"), [("a.h264", "libx264"), ("a.ts", "libx264"), ("a.avi", "libx264")])
def test_times_start_at_zero_and_rise_in_other_containers(tmp_path, name, codec):
    video = Video(clip(tmp_path / name, range(0, 400, 40), codec=codec))
    times = [frame.time for frame in video.frames()]
    assert (len(times), times[0], video.damage) == (10, 0, None)
    assert name == "a.h264" or times[-1] == Fraction(9, 25)
    assert (np.diff(times) > 0).all()


@pytest.mark.parametrize(("name", "options"), [("clip.mp4", {"movflags": "faststart"}), ("clip.mkv", {})])
def test_a_cut_video_keeps_its_frames_and_names_the_first_lost_one(model, tmp_path, capsys, name, options):
    path = clip(tmp_path / name, range(0, 2400, 40), codec="mpeg4", **options)
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 2 // 3])
    assert predict(tmp_path, path) == 1
    lines, frames = written(tmp_path)
    assert 10 < len(lines) == len(frames) < 60
    message = capsys.readouterr().err
    assert f"at frame {len(lines)} (" in message or f"at frame {len(lines) - 1} (" in message
    with pytest.warns(UserWarning, match="at frame"):
        assert len(tridet.detect(model, path)) == len(lines)


def test_a_file_that_is_no_video_does_not_stop_the_others(model, tmp_path, capsys):
    (tmp_path / "text.mp4").write_text("not a video")
    clip(tmp_path / "clip.mp4", [0])
    (tmp_path / "list.mp4").write_text("ffconcat version 1.0\nfile clip.mp4\n")
    assert predict(tmp_path, *(tmp_path / f"{name}.mp4" for name in ("text", "missing", "list", "clip"))) == 1
    assert capsys.readouterr().err.count("tridet: error: ") == 3
    assert sorted(file.name for file in (tmp_path / "out" / "videos").iterdir()) == ["clip.jsonl", "clip.mp4"]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupted_video_keeps_what_was_done(model, tmp_path, capsys, monkeypatch, number):
    draw, lines_so_far = predict_video.draw_detections, []

    def interrupting(*arguments):
        lines_so_far.append((tmp_path / "out" / "videos" / "clip.jsonl").read_text().count("\n"))
        if len(lines_so_far) == 3:
            signal.raise_signal(number)
        return draw(*arguments)

    monkeypatch.setattr(predict_video, "draw_detections", interrupting)
    assert predict(tmp_path, clip(tmp_path / "clip.mp4")) == 128 + number
    assert (lines_so_far, list(map(len, written(tmp_path)))) == ([1, 2, 3], [3, 3])
    assert "interrupted at frame 3" in capsys.readouterr().err
    assert predict(tmp_path, tmp_path / "clip.mp4") == 0  # its own files are replaced


def test_an_earlier_files_fault_is_named_after_an_interruption(model, tmp_path, capsys, monkeypatch):
    (tmp_path / "text.mp4").write_text("not a video")
    monkeypatch.setattr(predict_video.VideoWriter, "write", lambda *_: signal.raise_signal(signal.SIGINT))
    assert predict(tmp_path, tmp_path / "text.mp4", clip(tmp_path / "clip.mp4", [0])) == 130
    assert f"cannot read the video {tmp_path / 'text.mp4'}" in capsys.readouterr().err


def test_no_file_of_the_users_is_replaced(model, tmp_path, capsys):
    (tmp_path / "out" / "videos").mkdir(parents=True)
    own = clip(tmp_path / "out" / "videos" / "clip.mp4", [0])
    before = own.read_bytes()
    for source, cause in ((own, "is an input"), (clip(tmp_path / "clip.mkv", [0]), "is not as tridet wrote it")):
        assert predict(tmp_path, source) == 1
        assert cause in capsys.readouterr().err
    assert own.read_bytes() == before


def test_the_command_line_prints_a_warning_as_a_note(model, tmp_path, capsys):
    from PIL import Image

    model.config = model.config.with_options({"pixel_range": (0, 10)})
    tridet.save(model, tmp_path / "model.safetensors")
    Image.fromarray(np.full((32, 32), 5000, np.uint16)).save(tmp_path / "deep.png")
    with warnings.catch_warnings():
        warnings.simplefilter("default")
        assert predict(tmp_path, tmp_path / "deep.png") == 0
    assert capsys.readouterr().err.count("note: a 16-bit image lies almost wholly outside") == 1
