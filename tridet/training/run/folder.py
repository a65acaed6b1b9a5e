"""A run's folder: its checkpoint, settings, log and pictures."""

from __future__ import annotations

import contextlib
import functools
import importlib.util
import json
import re
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import filelock

from tridet.data.errors import StrPath
from tridet.evaluation import Scores, plot_by_score, plot_confusion_matrix, plot_precision_recall
from tridet.models.weights.checkpoint import FILE_NAME, Checkpoint, CheckpointError
from tridet.runtime.files import RECORD, OutputFolder, replacing
from tridet.runtime.reporter import Reporter
from tridet.training.config import TrainConfig
from tridet.training.run.curves import plot_curves

PENDING = "pending-overwrite"
_ENDED = "pending-overwrite-ended"  # the name of `PENDING` while its files move up
_SCORE_PLOTS: dict[str, Callable[[Scores, Path], object]] = {
    "precision_recall.png": plot_precision_recall,
    "by_score.png": plot_by_score,
    "confusion_matrix.png": plot_confusion_matrix,
}
_LOG_START = re.compile(rb'\{"step": \d+, "epoch": |\Z')


class RunFolder:
    """A run that overwrites a model works in the folder `PENDING` beside it, and takes its place when it ends.

    Only the first rank calls these methods.
    """

    def __init__(self, path: StrPath, reporter: Reporter) -> None:
        self.path = Path(path).expanduser()
        self.checkpoint = self.path / FILE_NAME
        self.settings = self.path / "run.json"
        self.log = self.path / "log.jsonl"
        self.curves = self.path / "curves.png"
        self._pictures = self.curves, *(self.path / name for name in _SCORE_PLOTS)
        self._beside = self.settings, self.log, *self._pictures
        self.reporter = reporter
        self._kept_pictures: set[Path] = set()  # which the user has been told about

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Keep other runs out, until the block or the process ends. A run that writes nothing leaves no folder."""
        if self.path.exists() and not self.path.is_dir():
            raise NotADirectoryError(f"out must be a folder, and {self.path} is a file")
        created = [folder for folder in (self.path, *self.path.parents) if not folder.exists()]
        self.path.mkdir(parents=True, exist_ok=True)
        lock = filelock.FileLock(self.path / ".tridet-lock")
        try:
            lock.acquire(blocking=False)
        except filelock.Timeout:
            raise FileExistsError(f"another process is training in {self.path}") from None
        try:
            self._move_ended_run()
            yield
        finally:
            with contextlib.suppress(OSError):
                Path(lock.lock_file).unlink()  # while it is held, or it could be the next run's
            lock.release()
            with contextlib.suppress(OSError):
                for folder in created:
                    folder.rmdir()

    def holds_run(self) -> bool:
        return self.checkpoint.exists() or self.settings.exists() or (self.path.is_dir() and self._pending.holds_run())

    def working_folder(self, resume: bool, overwrite: bool) -> RunFolder:
        """This folder, or the pending one in it. Raises if a run or a user's file would be lost. Changes nothing."""
        if resume and overwrite:
            raise ValueError("choose resume or overwrite, not both")
        if foreign := self._foreign_files():
            raise FileExistsError(
                f"{foreign[0]} is not from a tridet run here, or is damaged, so it stays: choose another --out"
            )
        if self.holds_run() and not (resume or overwrite):
            raise FileExistsError(
                f"{self.path} already holds a run: "
                "continue it with --resume, replace it with --overwrite, or choose another --out"
            )
        if self._pending.holds_run() or (overwrite and self.checkpoint.exists()):
            return self._pending.working_folder(resume, overwrite)
        return self

    def saved(self) -> Checkpoint | None:
        """The checkpoint to resume from, if there is one yet."""
        if not self.checkpoint.exists():
            return None
        saved = Checkpoint.read(self.checkpoint, with_state=True)
        if saved.run is None:
            raise ValueError(f"{self.checkpoint} was not written by a training run: fine-tune it with --init")
        if saved.run.get("saved_again") and not saved.run.get("ended") and saved.run["step"] < saved.run["steps"]:
            raise ValueError(f"tridet.save wrote {self.checkpoint}, without the optimiser's state: use it with --init")
        return saved

    def recorded_settings(self, saved: Checkpoint | None = None) -> dict[str, Any] | None:
        """The run's settings and `transforms`: from its `saved` checkpoint, or from `run.json` if that is tridet's."""
        if saved is not None and saved.run is not None:
            return saved.run["settings"] | {"transforms": saved.run.get("transforms")}
        with contextlib.suppress(FileNotFoundError, ValueError):
            content = json.loads(self.settings.read_bytes())
            if isinstance(content, dict) and content.keys() >= {"recipe", "model_options", "checkpoint_every"}:
                return content
        return None

    def begin(self, config: TrainConfig, transforms: str | None, step: int, scored: bool) -> None:
        """Record the settings, and drop what an earlier process did after `step`.

        That step's scores go too, unless `scored` says that the checkpoint has taken them into account.
        """
        settings = config.to_dict() | ({} if transforms is None else {"transforms": transforms})
        with replacing(self.settings) as partial:
            partial.write_text(json.dumps(settings, indent=2) + "\n", encoding="utf-8")
        if step == 0:
            self._remove_pictures()
        with self.log.open("ab") as log:
            length = 0
            for raw, line in self._lines():
                if line["step"] > step or (line["step"] == step and "loss" not in line and not scored):
                    break
                length += len(raw)
            log.truncate(length)

    def append(self, line: dict[str, Any]) -> None:
        with self.log.open("a", encoding="utf-8") as log:
            print(json.dumps(line), file=log)

    def draw(self, scores: Scores | None = None) -> None:
        if importlib.util.find_spec("matplotlib") is None:
            return
        self._write_picture(self.curves, lambda path: plot_curves([line for _, line in self._lines()], path))
        if scores is not None:
            for name, plot in _SCORE_PLOTS.items():
                self._write_picture(self.path / name, functools.partial(plot, scores))

    def adopt_pending(self) -> None:
        """Put the pending run in this one's place. If the process dies midway, the next one finishes the move."""
        if self._pending.holds_run():
            self._pending.adopt_pending()
            self._remove_pictures()
            self._pending.path.rename(self.path / _ENDED)
            self._move_ended_run()

    def _move_ended_run(self) -> None:
        ended = RunFolder(self.path / _ENDED, self.reporter)
        if not ended.path.exists():
            return
        for old, new in ((self.checkpoint, ended.checkpoint), (self.settings, ended.settings), (self.log, ended.log)):
            if new.exists():
                new.replace(old)
        for picture in filter(OutputFolder(ended.path).wrote, ended._pictures):
            self._write_picture(self.path / picture.name, functools.partial(shutil.copyfile, picture))
            picture.unlink()
        (ended.path / RECORD).unlink(missing_ok=True)
        if any(ended.path.iterdir()):  # the user's own files, which go back to where they were
            ended.path.rename(self._pending.path)
        else:
            ended.path.rmdir()

    def _write_picture(self, picture: Path, write: Callable[[Path], object]) -> None:
        try:
            with OutputFolder(self.path).writing() as scratch:
                write(scratch / picture.name)
        except FileExistsError:
            if picture not in self._kept_pictures:
                self.reporter.notes([f"{picture} is not as this version of tridet drew it, so it is not replaced"])
            self._kept_pictures.add(picture)

    def _remove_pictures(self) -> None:
        for picture in filter(OutputFolder(self.path).wrote, self._pictures):
            picture.unlink()

    @property
    def _pending(self) -> RunFolder:
        return RunFolder(self.path / PENDING, self.reporter)

    def _foreign_files(self) -> list[Path]:
        """Files that have the name of a run's file, and that no run wrote."""
        settings = self.recorded_settings()
        if self.checkpoint.exists() and not self._wrote_checkpoint(settings):
            return [self.checkpoint]
        has_run = settings is not None or self.checkpoint.exists()
        foreign = [file for file in self._beside if file.exists() and not has_run]
        if self.settings.exists() and settings is None:
            foreign.append(self.settings)
        if self.log.exists():
            with self.log.open("rb") as log:
                foreign += [] if _LOG_START.match(log.read(64)) else [self.log]
        return foreign

    def _wrote_checkpoint(self, settings: dict[str, Any] | None) -> bool:
        """Whether the checkpoint is a run's own. One that `tridet.save` wrote must be of this very run."""
        try:
            run = Checkpoint.read(self.checkpoint).run
        except CheckpointError:
            return False
        if run is None or not run.get("saved_again"):
            return run is not None
        return settings is not None and run["settings"].items() <= settings.items()

    def _lines(self) -> list[tuple[bytes, dict[str, Any]]]:
        """The log, up to a line that a crash cut short."""
        lines = []
        with self.log.open("rb") as file, contextlib.suppress(ValueError):
            for raw in file:
                line = json.loads(raw)
                if not (raw.endswith(b"\n") and isinstance(line, dict) and "step" in line):
                    break
                lines.append((raw, line))
        return lines
