"""What a file's or a folder's name says: its split, and whether it holds images or labels."""

from __future__ import annotations

import os
import re
import unicodedata
from collections.abc import Iterable, Sequence
from functools import lru_cache
from itertools import takewhile

from tridet.data.images import IMAGE_SUFFIXES

SPLIT_ALIASES = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "validate", "minival", "eval", "dev"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
    **dict.fromkeys(("trainval", "train_val"), "trainval"),
}
SCORED = frozenset({"val", "test"})
IMAGE_FOLDERS = ("images", "jpegimages", "pngimages", "image", "imgs", "img", "photos", "frames", "raw", "data")
LABEL_FOLDERS = ("labels", "label", "annotations", "annotation", "xml", "xmls", "txt", "json")

_AFFIX = r"(?:images?|imgs?|labels?|annotations?|instances|data|set|(?:auto)?split|list|obj|coco|[\d _.-])*"
_SPLIT_NAME = re.compile(f"{_AFFIX}({'|'.join(SPLIT_ALIASES)}){_AFFIX}")


@lru_cache(maxsize=4096)
def split_named(name: str) -> str | None:
    """The split that a whole name stands for: `valid`, `val2017` or `obj_Train_data`, but not `test_tube`."""
    match = _SPLIT_NAME.fullmatch(name.lower())
    return SPLIT_ALIASES[match[1]] if match else None


def split_words(name: str) -> list[str | None]:
    """For each word of a name such as `petsTest_night`, the split that it names, if any."""
    return [SPLIT_ALIASES.get(word.lower()) for word in re.findall("[A-Z]?[a-z]+|[A-Z]+", name)]


def folded(name: str) -> str:
    """Equal for names that Windows or macOS take as one."""
    return unicodedata.normalize("NFC", name).casefold()


def suffix(path: str) -> str:
    return os.path.splitext(path)[1].lower()


def stem(path: str) -> str:
    return os.path.splitext(os.path.basename(path))[0]


def subset_of(coco_file: str) -> str:
    """The name that a COCO file shares with its images' folder: val2017 for instances_val2017.json."""
    return stem(coco_file).removeprefix("instances_").removeprefix("person_keypoints_")


def is_image(path: str) -> bool:
    return suffix(path) in IMAGE_SUFFIXES


def without_image_suffix(name: str) -> str:
    return os.path.splitext(name)[0] if is_image(name) else name


def shared_beginning(paths: Iterable[Sequence[str]]) -> list[str]:
    """The names that all of these lists of names begin with."""
    return [names[0] for names in takewhile(lambda names: len(set(names)) == 1, zip(*paths))]


def distinct_names(paths: Sequence[str]) -> list[str]:
    """The shortest of three namings that tells the files apart: stem, path without suffix, whole path."""
    names = [stem(path) for path in paths]
    if len(set(names)) == len(set(paths)):
        return names
    common = os.path.join(os.path.commonpath({os.path.dirname(path) for path in paths}), "")
    relative = [path.removeprefix(common).replace(os.sep, "/") for path in paths]
    names = [os.path.splitext(path)[0] for path in relative]
    return names if len(set(names)) == len(set(paths)) else relative
