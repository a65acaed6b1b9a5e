"""Frames to an H.264 file that common players can show."""

from __future__ import annotations

from fractions import Fraction
from pathlib import Path
from typing import Any, Self

import numpy as np

from tridet.data.video.reading import Frame, Video, import_av

# The file is playable up to its last fragment even if the process is killed. Closing makes it an ordinary MP4.
_CONTAINER_OPTIONS = {"movflags": "+frag_keyframe+delay_moov+hybrid_fragmented"}
# Without B-frames, packets come in the order of showing, so each frame lasts exactly until the next.
_ENCODER_OPTIONS = {"crf": "20", "preset": "veryfast", "bf": "0"}
_BT_601 = 6  # FFmpeg's number for the matrix by which PyAV converts from RGB


class VideoWriter:
    """Writes upright frames, each at its own time. An odd side gains a pixel, since H.264 halves the colours' size."""

    def __init__(self, path: Path, source: Video) -> None:
        self._av = import_av()
        self._source = source
        self._container = self._av.open(f"file:{path}", "w", format="mp4", container_options=_CONTAINER_OPTIONS)
        self._stream: Any = None
        self._durations: dict[int, int] = {}  # by timestamp, of the frames in the encoder

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with self._container:
            if self._stream is not None:
                self._encode(None)

    def write(self, frame: Frame) -> None:
        """A frame of another size than the first is resized to that."""
        pixels = np.pad(
            np.asarray(frame.image), [(0, frame.image.height % 2), (0, frame.image.width % 2), (0, 0)], "edge"
        )
        if self._stream is None:
            self._stream = self._new_stream(pixels.shape[0], pixels.shape[1], frame.pixel_aspect)
        picture = self._av.VideoFrame.from_ndarray(pixels, format="rgb24")
        picture.time_base = time_base = self._source.time_base
        picture.pts = round(frame.time / time_base)
        self._durations[picture.pts] = round(frame.duration / time_base)
        self._encode(picture)

    def _new_stream(self, height: int, width: int, pixel_aspect: Fraction) -> Any:
        stream = self._container.add_stream("libx264", rate=self._source.rate, options=_ENCODER_OPTIONS)
        stream.height, stream.width, stream.pix_fmt = height, width, "yuv420p"
        stream.time_base = stream.codec_context.time_base = self._source.time_base
        stream.codec_context.sample_aspect_ratio = pixel_aspect
        stream.codec_context.colorspace = _BT_601
        return stream

    def _encode(self, picture: Any) -> None:
        for packet in self._stream.encode(picture):
            packet.duration = self._durations.pop(packet.pts)
            self._container.mux(packet)
