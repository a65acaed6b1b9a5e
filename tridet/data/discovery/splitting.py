"""Which split each labelled image is in: by a list if there is one, and otherwise by the names of its folders."""

from __future__ import annotations

import os
import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace

from tridet.data.discovery.folders import Folder
from tridet.data.discovery.names import (
    IMAGE_FOLDERS,
    LABEL_FOLDERS,
    shared_beginning,
    split_named,
    stem,
    without_image_suffix,
)
from tridet.data.discovery.places import (
    Places,
    in_renamed_folder,
    interpretations,
    locate_images,
    missing_images,
    slashed,
)
from tridet.data.errors import MAX_LIST_BYTES, DataError, quoted
from tridet.data.parsing import read_lines
from tridet.data.records import Listing, Record, records_of

_LIST_PLACES = ("imagesets/main", "imagesets", "splits", "")  # in a data set's folder; the first with a list counts


def with_splits(folder: Folder, listings: list[Listing], wanted: Collection[str]) -> list[Listing]:
    """The listings with their splits and names. A list that is `wanted` by name is read whatever it is called."""
    named = _named_by_folders(folder, listings, [listing.home for listing in listings])
    if len({listing.split for listing in named}) == 1 and not any(listing.declared for listing in named):
        named = _named_by_image_folders(folder, listings) or named
    lists = _split_lists(folder, {name.rpartition("/")[2].lower() for name in wanted})
    by_data_set = defaultdict(list)
    for listing in named:
        home = listing.home
        while home not in lists and home != os.path.dirname(home):
            home = os.path.dirname(home)
        by_data_set[None if listing.declared else home].append(listing)
    with_lists: list[Listing] = []
    for root, group in by_data_set.items():
        with_lists += _listed(folder, root, lists[root], group) if root in lists else group
    return with_lists


def _named_by_folders(folder: Folder, listings: list[Listing], homes: list[str]) -> list[Listing]:
    """The outermost name decides. A folder around all the labels does only if they are not split up inside it."""
    paths = [folder.parts(home) for home in homes]
    shared = len(shared_beginning(paths))
    named = []
    for listing, parts in zip(listings, paths):
        depth = next((depth for depth in range(shared, len(parts)) if split_named(parts[depth])), None)
        if depth is None:
            name = "/".join(filter(None, [*parts, listing.name])) or "."
            named.append(replace(listing, name=name))
        else:
            named.append(replace(listing, name="/".join(parts[: depth + 1]), split=split_named(parts[depth])))
    around = next(filter(None, map(split_named, [*paths[0][:shared], os.path.basename(folder.root)])), None)
    splits = {listing.split for listing in named}
    if around is None or None not in splits or splits & {"val", "test"}:
        return named
    return [listing if listing.declared else replace(listing, split=around) for listing in named]


def _named_by_image_folders(folder: Folder, listings: list[Listing]) -> list[Listing] | None:
    """For labels that lie together, while their images lie in images/train and images/val."""
    parts: list[Listing] = []
    homes: list[str] = []
    for listing in listings:
        groups = defaultdict(list)
        for record in listing.records:
            groups[os.path.dirname(record.file)].append(record)
        parts += [replace(listing, records=records, name="") for records in groups.values()]
        homes += groups
    named = _named_by_folders(folder, parts, homes)
    splits = {listing.split for listing in named}
    return named if len(splits) > 1 and splits & {"val", "test"} else None


def _split_lists(folder: Folder, wanted: set[str]) -> dict[str, list[str]]:
    """The split lists of each data set's folder: a VOCdevkit has one such folder a year."""
    texts = folder.with_suffix(".txt")
    if folder.is_whole and os.path.basename(folder.root).lower() in LABEL_FOLDERS:
        for place in ("ImageSets/Main", "ImageSets", "splits", "."):
            beside = folder.contents(os.path.normpath(os.path.join(folder.root, "..", place)))
            texts += [path for path in beside.files if path.lower().endswith(".txt")]
    lists: dict[str, dict[int, list[str]]] = defaultdict(lambda: defaultdict(list))
    for path in texts:
        if path not in folder.used and (stem(path).lower() in wanted or split_named(stem(path))):
            parent = os.path.dirname(path)
            rank, place = next(
                (rank, place)
                for rank, place in enumerate(_LIST_PLACES)
                if not place or slashed(parent).lower().endswith("/" + place)
            )
            home = os.path.normpath(parent[: len(parent) - len(place)])
            if not any(map(split_named, folder.parts(home))):  # valid/train.txt does not make valid/ training data
                lists[home][rank].append(path)
    return {home: by_rank[min(by_rank)] for home, by_rank in lists.items()}


def _listed(folder: Folder, home: str, lists: list[str], listings: list[Listing]) -> Iterator[Listing]:
    """A listing for each of the `lists` in the data set's folder `home`, and what is left of the `listings`."""
    index = _Index(home, records_of(listings))
    categories = {name: number for listing in listings for name, number in listing.categories.items()}
    listed: set[int] = set()
    splits: set[str | None] = set()
    for path in lists:
        folder.used.add(path)
        lines = [re.sub(r"\s\S+\.xml$", "", line).strip('" ') for line in read_lines(path, MAX_LIST_BYTES) if line]
        lines = list(dict.fromkeys(map(slashed, lines)))
        matches = index.find(lines, path)
        if not any(matches) and (rebased := in_renamed_folder(folder, lines, home)):
            matches = index.find(rebased, path)
            lines = rebased if any(matches) else lines
        labelled = [record for match in matches for record in match]
        split = split_named(stem(path))
        if lines and not labelled and split != "test" and not all(listing.split for listing in listings):
            raise DataError(f"{path} lists images such as {quoted(lines[0])}, and none of them has labels in {home}")
        if not labelled:
            folder.notes.append(f"{path} is skipped: it lists no image that has labels")
            continue
        unmatched = [line for line, match in zip(lines, matches) if not match]
        records = labelled + _without_labels(folder, unmatched, home, labelled, path)
        name = "/".join([*folder.parts(home), stem(path)])
        yield Listing(path, home, records, categories, split=split, name=name, declared=True)
        listed |= set(map(id, labelled))
        splits.add(split)
    for listing in listings:
        if rest := [record for record in listing.records if id(record) not in listed]:
            overruled = splits & {"train", "trainval"} and listing.split in ("train", "trainval")
            yield replace(listing, records=rest, split=None if overruled else listing.split)


class _Index:
    """Records by the paths that a list may give for them, without the suffix."""

    def __init__(self, home: str, records: Sequence[Record]) -> None:
        self._home = home
        self._by_path: dict[str, list[Record]] = defaultdict(list)
        self._by_stem: dict[str, list[Record]] = defaultdict(list)
        for record in records:
            paths = {os.path.splitext(path)[0] for path in (record.file, record.source)}
            for path in list(paths):
                first, _, rest = path.removeprefix(home + os.sep).partition(os.sep)
                if first.lower() in IMAGE_FOLDERS + LABEL_FOLDERS:  # Annotations/day/1.xml is listed as day/1
                    paths.add(os.path.join(home, rest))
            for path in paths:
                self._by_path[path].append(record)
            self._by_stem[stem(record.file)].append(record)

    def find(self, lines: list[str], path: str) -> list[list[Record]]:
        keys = [without_image_suffix(line).removesuffix(".xml") for line in lines]
        candidates = ([self._by_path.get(key, []) for key in paths] for paths in interpretations(keys, [self._home]))
        matches: list[list[Record]] = next(filter(any, candidates), [[] for _ in keys])
        matches = [match or self._by_stem.get(key, []) for key, match in zip(keys, matches)]
        for line, match in zip(lines, matches):
            if len({record.file for record in match}) > 1:
                raise DataError(f"{path}: {quoted(line)} could be {match[0].file} or {match[-1].file}")
        return matches


def _without_labels(folder: Folder, lines: list[str], home: str, labelled: list[Record], path: str) -> list[Record]:
    """Listed images without a label file, as CVAT leaves those that hold no object."""
    if not lines:
        return []
    places = Places([os.path.commonpath({os.path.dirname(record.file) for record in labelled}), home])
    places.folders.extend(path for name, path in folder.contents(home).folders.items() if name in IMAGE_FOLDERS)
    images = locate_images(folder, lines, places) or missing_images(lines, places)
    folder.notes.append(f"{len(lines)} images in {path} have no labels and count as empty, such as {lines[0]}")
    return [Record(image.file, image.file, image.exists, image.file, None, []) for image in images]
