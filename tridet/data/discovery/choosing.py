"""Which of a data set's splits are trained on and scored: its own choice, or the user's by name."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Sequence

from tridet.data.discovery.names import SCORED, SPLIT_ALIASES, shared_beginning, split_words
from tridet.data.discovery.places import slashed
from tridet.data.errors import DataError, quoted
from tridet.data.records import Listing, records_of


def select(listings: list[Listing], name: str) -> list[Listing]:
    """The listings of a split's usual name, or of a list, file or folder, as in VOC2007/test."""
    key = slashed(name).lower().removesuffix(".json").removesuffix(".txt")
    split = SPLIT_ALIASES.get(key)
    if split is not None:
        chosen = [listing for listing in listings if listing.split == split]
        chosen = chosen or [listing for listing in listings if listing.split is None and split == "train"]
    else:
        key = re.sub(r"(^|/)instances_", r"\1", key)
        chosen = [listing for listing in listings if key == "." or f"/{key}/" in f"/{listing.name.lower()}/"]
    if not chosen:
        names = list(dict.fromkeys(listing.name for listing in listings))
        raise DataError(f"the data set has no split {quoted(name)}; choose from {', '.join(names[:30])}")
    return chosen


def choose(
    listings: list[Listing], train: Sequence[str], val: str | None, notes: list[str]
) -> dict[str, list[Listing]]:
    """The listings of each split that is used: those that the user named, and otherwise the data set's own."""
    named = {"train": [listing for name in train for listing in select(listings, name)]}
    named["val"] = [] if val is None else select(listings, val)
    taken = {id(listing) for chosen in named.values() for listing in chosen}
    by_split: dict[str | None, list[Listing]] = defaultdict(list)
    for listing in listings:
        if id(listing) not in taken:
            by_split[listing.split].append(listing)
    unassigned = by_split.pop(None, [])
    if train:
        if any(listing.split == "trainval" for listing in named["train"]):
            by_split.pop("val", None)
        by_split.pop("trainval", None)
    elif unassigned and not by_split.keys() & {"train", "trainval"}:
        _refuse_lookalikes(unassigned, notes)
        by_split["train"], unassigned = unassigned, []
    elif unassigned and val is None and by_split.keys() == {"train"} and not by_split["train"][0].declared:
        raise DataError(
            f"cannot tell whether the folder {by_split['train'][0].name} is the training split or a class, since "
            f"{unassigned[0].name} is in no split: pass --train-split train, or --train-split . to train on all"
        )
    if unassigned:
        unused = records_of(unassigned)
        notes.append(f"{len(unused)} labelled images are in no split and are unused, such as {unused[0].file}")
    chosen = by_split | {role: group for role, group in named.items() if group}
    return {role: chosen[role] for role in ("train", "trainval", "val", "test") if chosen.get(role)}


def _refuse_lookalikes(listings: list[Listing], notes: list[str]) -> None:
    """pets_test, or test_night beside train_day, is no split's name, but it is hardly meant to be trained on."""
    paths = [listing.name.split("/") for listing in listings]
    shared = len(shared_beginning(paths))
    names = {name: split_words(name) for path in paths for name in path[shared:]}
    has_train = any("train" in words or "trainval" in words for words in names.values())
    advice = "choose with --train-split and --val-split"
    for name, words in names.items():
        if SCORED.isdisjoint(words):
            continue
        if has_train or words[-1] in SCORED:
            raise DataError(f"cannot tell whether {name} is a split: {advice}, or pass --train-split . to train on all")
        notes.append(f"{name} is not a split's name, so it is training data; if it is a split, {advice}")
