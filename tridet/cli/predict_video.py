"""`tridet predict` on videos: each frame's results are written as they come."""

from __future__ import annotations

import glob
import json
import os
from collections.abc import Sequence
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

import numpy as np

from tridet.cli.output import print_line
from tridet.data import DataError, draw_detections
from tridet.data.discovery.names import distinct_names
from tridet.data.loading.frames import video_pictures
from tridet.data.video.reading import Frame, Video, import_av
from tridet.data.video.writing import VideoWriter
from tridet.evaluation import Results
from tridet.inference.notes import cap_notes, size_notes
from tridet.inference.running import Runner, class_names
from tridet.models.config import ModelConfig
from tridet.runtime.distributed import ALONE
from tridet.runtime.files import OutputFolder
from tridet.runtime.reporter import Reporter
from tridet.training.run.interruption import Interruption


class VideoPredictor:
    """Checks at once that no result would replace a user's file. `trained` is the model's config as it was saved."""

    def __init__(
        self,
        paths: Sequence[str],
        runner: Runner,
        trained: ModelConfig,
        outputs: OutputFolder,
        min_score: float,
        draw: bool,
    ) -> None:
        self._runner, self._trained, self._outputs = runner, trained, outputs
        self._min_score, self._draw = min_score, draw
        self._classes = class_names(runner.model)
        self._category_ids = runner.model.category_ids or range(len(self._classes))
        self._reporter = Reporter()
        files = list(dict.fromkeys(os.path.abspath(os.path.expanduser(path)) for path in paths))
        self.names = {file: f"videos/{name}" for file, name in zip(files, distinct_names(files) if files else ())}
        for name in self.names.values():
            import_av()
            outputs.check(*(glob.escape(name + suffix) for suffix in ((".jsonl", ".mp4") if draw else (".jsonl",))))

    def run(self, path: str) -> None:
        """What was done stays, also if the video is damaged or the command is interrupted."""
        video, name = Video(path), self.names[path]
        # A signal waits until a frame is in both files, and until they are closed.
        with Interruption(ALONE) as interruption:
            frame_count, detection_count = self._write(video, name, interruption)
            print_line(f"{detection_count} detections in {frame_count} frames reach --min-score {self._min_score}")
            drawn = f", and drawn in {self._outputs.path / name}.mp4" if self._draw else ""
            print_line(f"They are in {self._outputs.path / name}.jsonl{drawn}")
            if interruption.is_pending(0):
                self._reporter.notes([f"{path} was interrupted at frame {frame_count}; the frames before it are kept"])
        if video.damage is not None:
            raise DataError(video.damage)

    def _write(self, video: Video, name: str, interruption: Interruption) -> tuple[int, int]:
        """Returns the numbers of frames and of detections."""
        runner, outputs = self._runner, self._outputs
        frame_count = detection_count = 0
        notes: list[str] = []
        with ExitStack() as stack:
            lines = stack.enter_context(stack.enter_context(outputs.growing(f"{name}.jsonl")).open("w"))
            if self._draw:
                writer = stack.enter_context(VideoWriter(stack.enter_context(outputs.growing(f"{name}.mp4")), video))
            progress = stack.enter_context(self._reporter.bar(Path(name).name))
            pictures = stack.enter_context(closing(video_pictures(video, runner.batch_size)))
            for picture, (results, cutoffs) in runner.in_order(pictures):
                frame = picture.frame
                assert frame is not None
                if frame.number == 0:
                    self._reporter.notes(size_notes(np.array([frame.image.size[::-1]]), self._trained, runner.config))
                notes = notes or cap_notes(cutoffs, runner.config, self._min_score)
                kept = results.select(results.scores >= self._min_score)
                print(json.dumps(self._described(frame, kept)), file=lines, flush=True)
                if self._draw:
                    drawn = draw_detections(frame.image, kept.corners(), kept.labels, kept.scores, self._classes)
                    writer.write(frame._replace(image=drawn))
                frame_count += 1
                detection_count += len(kept)
                progress(frame_count, max(frame_count, video.expected_frames))
                if interruption.is_pending(0):
                    break
        self._reporter.notes(notes)
        return frame_count, detection_count

    def _described(self, frame: Frame, results: Results) -> dict[str, Any]:
        detections = [
            {
                "category_id": self._category_ids[label],
                "category_name": self._classes[label],
                "bbox": box,
                "score": score,
            }
            for box, score, label in zip(results.boxes.tolist(), results.scores.tolist(), results.labels.tolist())
        ]
        return {"frame": frame.number, "time": float(frame.time), "detections": detections}
