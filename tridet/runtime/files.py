"""Writing files so that none is ever half written, and none of the user's own is replaced."""

from __future__ import annotations

import contextlib
import hashlib
import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path

RECORD = ".tridet-outputs"  # in an output folder: the SHA-256 of each file that tridet wrote there, one a line


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A place to write a file that then takes the place of `path`. What a killed writer left is cleared."""
    folder = path.with_name(f".{path.name}.partial")  # a folder, since safetensors makes temporary files of its own
    folder.mkdir(parents=True, exist_ok=True)
    partial = folder / path.name
    try:
        yield partial
        with contextlib.suppress(PermissionError):  # not every file system has modes
            partial.chmod(folder.stat().st_mode & 0o666)  # safetensors ignores the umask
        with partial.open("r+b") as file:
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        shutil.rmtree(folder, ignore_errors=True)


class OutputFolder:
    """A folder in which a command replaces only what tridet wrote and nobody has changed, and none of its `inputs`."""

    def __init__(self, path: str | os.PathLike[str], inputs: Iterable[str | os.PathLike[str]] = ()) -> None:
        self.path = Path(path).expanduser()
        self._inputs = {os.path.realpath(file) for file in inputs}
        self._record = self.path / RECORD
        self._written = set(self._record.read_bytes().split()) if self._record.exists() else set()

    def check(self, *patterns: str) -> None:
        """Raise now, before the work, if a file that one of these glob patterns matches could not be replaced."""
        if self.path.exists() and not self.path.is_dir():
            raise NotADirectoryError(f"out must be a folder, and {self.path} is a file")
        for pattern in patterns:
            for file in self.path.glob(pattern):
                if file.is_file() and not file.name.startswith("."):
                    self._check_file(file)

    @contextlib.contextmanager
    def writing(self) -> Iterator[Path]:
        """An empty folder to write in. Its files then move to the same places in this one."""
        self.path.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".partial-", dir=self.path) as scratch:
            yield Path(scratch)
            places = {
                file: self.path / file.relative_to(scratch) for file in Path(scratch).rglob("*") if file.is_file()
            }
            for place in filter(os.path.lexists, places.values()):
                self._check_file(place)
            self._remember(places)
            for file, place in places.items():
                with replacing(place) as partial:
                    shutil.move(file, partial)

    @contextlib.contextmanager
    def growing(self, name: str) -> Iterator[Path]:
        """The free place of a file that can be read as it is written, and that stays however the block ends."""
        place = self.path / name
        place.parent.mkdir(parents=True, exist_ok=True)
        if os.path.lexists(place):
            self._check_file(place)
            place.unlink()
        try:
            yield place
        finally:
            self._remember([place] if place.is_file() else [])

    def wrote(self, file: str | os.PathLike[str]) -> bool:
        """Whether tridet wrote this file here, and nobody has changed it."""
        return bool(self._written) and os.path.isfile(file) and _digest(Path(file)) in self._written

    def _remember(self, files: Iterable[Path]) -> None:
        digests = set(map(_digest, files)) - self._written
        with self._record.open("ab") as record:
            record.write(b"".join(digest + b"\n" for digest in sorted(digests)))
        self._written |= digests

    def _check_file(self, file: Path) -> None:
        if os.path.realpath(file) in self._inputs:
            raise FileExistsError(f"{file} is an input, and lies where results go: choose another folder")
        if not self.wrote(file):
            raise FileExistsError(f"{file} is not as tridet wrote it, so it stays: move it, or choose another folder")


def _digest(file: Path) -> bytes:
    with file.open("rb") as content:
        return hashlib.file_digest(content, "sha256").hexdigest().encode()
