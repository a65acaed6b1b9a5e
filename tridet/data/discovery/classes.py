"""One list of classes for all the splits of a data set, which may spell and number them differently."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from tridet.data.discovery.names import folded
from tridet.data.errors import MAX_CLASSES, DataError, quoted
from tridet.data.records import Listing, records_of
from tridet.data.split import Id, id_key


class Classes(NamedTuple):
    ids: dict[str, Id]  # each class's name, and the first id that it was given
    spellings: dict[str, str]  # the class of each other spelling

    def numbered_as_in(self, listings: Sequence[Listing]) -> dict[str, Id]:
        """The classes with the category ids of one split's listings, which may differ from another's."""
        stated = (category for categories in _class_lists(listings) for category in categories.items())
        return with_ids(self.ids, {self.spellings.get(name, name): category_id for name, category_id in stated})


def class_key(name: str) -> str:
    """Equal for `cat` and `Cat`. Single letters keep their case: it tells characters and chess pieces apart."""
    return name if len(name) == 1 else folded(name)


def _class_lists(listings: Sequence[Listing]) -> list[dict[str, Id]]:
    """Each list once, though thousands of YOLO's folders may share it."""
    return list({id(listing.categories): listing.categories for listing in listings}.values())


def settle_classes(listings: Sequence[Listing], notes: list[str]) -> Classes:
    """Spellings are one class, unless one file lists both. VOC has no ids: its classes are counted from 0."""
    declared = _class_lists(listings)
    distinct = {key for names in declared for key, uses in Counter(map(class_key, names)).items() if uses > 1}
    ids: dict[str, Id] = {}
    for categories in declared:
        ids |= {name: category_id for name, category_id in categories.items() if name not in ids}
    used = (box.name for record in records_of(listings) for box in record.boxes)
    first: dict[str, str] = {}
    spellings = {}
    for name in ids or dict.fromkeys(used):
        key = name if class_key(name) in distinct else class_key(name)
        if first.setdefault(key, name) != name:
            spellings[name] = first[key]
            notes.append(f"the classes {quoted(first[key])} and {quoted(name)} are read as one")
    if len(first) > MAX_CLASSES:
        raise DataError(f"{listings[0].source} has {len(first):,} classes; the limit is {MAX_CLASSES:,}")
    if ids:
        return Classes({name: ids[name] for name in first.values()}, spellings)
    return Classes({name: label for label, name in enumerate(sorted(first.values()))}, spellings)


def with_ids(classes: Mapping[str, Id], preferred: Mapping[str, Id]) -> dict[str, Id]:
    """The `classes`, with the `preferred` category ids where there are any. No two get the same id."""
    ids: dict[str, Id] = {}
    taken: set[str] = set()
    for name, category_id in [*preferred.items(), *classes.items()]:
        if name not in ids and id_key(category_id) not in taken:
            ids[name] = category_id
            taken.add(id_key(category_id))
    spare = (number for number in itertools.count(1) if id_key(number) not in taken)
    return {name: ids[name] if name in ids else next(spare) for name in classes}


def match_classes(names: Sequence[str], among: Sequence[str]) -> list[int]:
    """The position of each of `names` among other classes, or -1. Case counts only where either list needs it."""
    exact = {name: label for label, name in enumerate(among)}
    loose = {class_key(name): label for label, name in enumerate(among)}
    for classes in (names, among):
        loose |= {key: -1 for key, uses in Counter(map(class_key, classes)).items() if uses > 1}
    return [exact.get(name, loose.get(class_key(name), -1)) for name in names]
