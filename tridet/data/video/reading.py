"""A video file to upright RGB frames, with their times."""

from __future__ import annotations

import os
from collections.abc import Iterator
from fractions import Fraction
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from tridet.data.errors import DataError, StrPath, printable
from tridet.data.images import check_size

VIDEO_SUFFIXES = frozenset(
    {".mp4", ".m4v", ".mov", ".3gp", ".mkv", ".webm", ".avi", ".wmv", ".flv", ".ogv"}
    | {".mpg", ".mpeg", ".ts", ".mts", ".m2ts", ".h264", ".h265", ".hevc"}
)
# Only formats that hold their own frames, whatever the file's name: a playlist would make FFmpeg open other places.
_OPTIONS = {"format_whitelist": "mov,matroska,avi,asf,flv,ogg,mpeg,mpegts,mpegvideo,h264,hevc"}
_USUAL_RATE = Fraction(25)  # as FFmpeg assumes for a file that states none
_SPARE_FRAMES = 3  # a whole file may state a length that is this much longer than its content


class Frame(NamedTuple):
    image: Image.Image  # RGB, turned as a player shows it
    number: int  # from 0, among the frames that could be decoded
    time: Fraction  # in seconds, from the file's start
    duration: Fraction
    pixel_aspect: Fraction  # a pixel's width over its height


def is_video(path: object) -> bool:
    return (
        isinstance(path, str | os.PathLike) and Path(path).suffix.lower() in VIDEO_SUFFIXES and not os.path.isdir(path)
    )


def import_av() -> ModuleType:
    try:
        import av
    except ModuleNotFoundError:
        raise ImportError("video needs PyAV: pip install 'tridet[video]'") from None
    return av


class Video:
    """A file that has a video stream. Reading goes on past damage, and `damage` then says where it began."""

    def __init__(self, path: StrPath) -> None:
        self.path = Path(os.path.abspath(os.path.expanduser(path)))
        self.damage: str | None = None
        self._last: Frame | None = None
        self._av = import_av()
        with self._opened() as container:
            stream = container.streams.best("video")
            if stream is None or stream.codec_context is None:
                raise DataError(f"{self.path} has no video stream that can be decoded")
            self.time_base: Fraction = stream.time_base
            self.rate: Fraction = stream.guessed_rate or _USUAL_RATE
            seconds = Fraction(container.duration or 0, self._av.time_base)
            self.expected_frames: int = stream.frames or round(seconds * self.rate)  # 0 if that is unknown
            # For other formats FFmpeg estimates a length, which cannot show that a part is missing.
            stated = {"mov": seconds, "matroska": seconds, "avi": stream.frames * self.time_base}
            self._format = container.format.name.partition(",")[0]
            self._seconds = stated.get(self._format, 0)

    def frames(self) -> Iterator[Frame]:
        """Every frame, in the order of showing. Times always rise, also where the file has none."""
        self._last = None
        self._packet_times: list[int | None] = []
        with self._opened() as container:
            stream = container.streams.best("video")
            start = Fraction(container.start_time or 0, self._av.time_base)
            aspect = stream.sample_aspect_ratio or Fraction(1)
            for decoded in self._decoded(container, stream):
                if decoded.is_corrupt:
                    self._note_damage("is damaged")
                check_size((decoded.height, decoded.width), str(self.path))
                last: Frame | None = self._last
                time = None if decoded.pts is None else max(Fraction(0), decoded.pts * self.time_base - start)
                if time is None or (last is not None and time <= last.time):
                    time = Fraction(0) if last is None else last.time + last.duration
                duration = decoded.duration * self.time_base if decoded.duration else 1 / self.rate
                image, is_turned = _upright(decoded)
                self._last = Frame(image, self._next_number(), time, duration, 1 / aspect if is_turned else aspect)
                yield self._last
        if self._last is None:
            raise DataError(f"no frame of {self.path} can be decoded")

    def _decoded(self, container: Any, stream: Any) -> Iterator[Any]:
        reached = Fraction(0)  # by any stream, since the sound may go on after the last frame
        try:
            for packet in container.demux():
                if (stamp := packet.dts if packet.pts is None else packet.pts) is not None:
                    reached = max(reached, (stamp + (packet.duration or 0)) * packet.time_base)
                if packet.stream.index == stream.index and packet.size:
                    yield from self._decode(stream, packet)
        except self._av.FFmpegError:
            self._note_damage("cannot be read on")
        yield from self._decode(stream, None)  # the frames that the decoder still holds
        if reached and self._seconds - reached > _SPARE_FRAMES / self.rate:
            self._note_damage(f"should last {float(self._seconds):.2f} s, but is cut short")

    def _decode(self, stream: Any, packet: Any) -> Iterator[Any]:
        try:
            frames = stream.decode(packet)
        except self._av.FFmpegError:
            self._note_damage("is damaged")
            return
        if self._format == "avi":  # which has times only for its packets, whose order need not be that of showing
            self._packet_times += [] if packet is None else [packet.dts]
            for frame in frames:
                frame.pts = self._packet_times.pop(0) if self._packet_times else None
        yield from frames
        if packet is not None and packet.is_corrupt:
            self._note_damage("is damaged")

    def _next_number(self) -> int:
        return 0 if self._last is None else self._last.number + 1

    def _note_damage(self, fault: str) -> None:
        time = 0 if self._last is None else self._last.time + self._last.duration
        place = f"at frame {self._next_number()} ({float(time):.2f} s)"
        self.damage = self.damage or printable(f"{self.path} {fault} {place}; every frame that can be decoded is used")

    def _opened(self) -> Any:
        if not self.path.is_file():
            raise DataError(f"the video {self.path} is missing")
        try:
            return self._av.open(f"file:{self.path}", container_options=_OPTIONS, metadata_errors="replace")
        except self._av.FFmpegError as error:
            raise DataError(
                f"cannot read the video {self.path}: {error.strerror}. Is it another kind of file, or cut short?"
            ) from None


def _upright(decoded: Any) -> tuple[Image.Image, bool]:
    """The frame as its display matrix turns and mirrors it, and whether its height and width trade places."""
    pixels = decoded.to_ndarray(format="rgb24")
    matrix = decoded.side_data.get("DISPLAYMATRIX")
    # The pixel at (x, y) is shown at (a x + c y, b x + d y).
    a, b, _, c, d = (1, 0, 0, 0, 1) if matrix is None else np.frombuffer(bytes(matrix), np.int32)[:5].tolist()
    is_turned = abs(b) > abs(a)
    across, down = (c, b) if is_turned else (a, d)
    pixels = pixels.swapaxes(0, 1) if is_turned else pixels
    return Image.fromarray(pixels[:: -1 if down < 0 else 1, :: -1 if across < 0 else 1]), is_turned
