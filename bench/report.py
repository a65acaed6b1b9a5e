"""Tables in Markdown, their verdicts, and the files that they are kept in."""

import functools
import platform
import re
from importlib import metadata
from pathlib import Path

import torch

RESULTS = Path(__file__).parent / "results"


@functools.cache
def machine():
    """The device and versions that a timing belongs to."""
    import cpuinfo

    on_gpu = torch.cuda.is_available()
    name = torch.cuda.get_device_name() if on_gpu else cpuinfo.get_cpu_info().get("brand_raw", platform.machine())
    packages = ("torch", "torchvision", "triton") if on_gpu else ("torch", "torchvision")
    versions = {package: metadata.version(package) for package in packages}
    return {"device": name, "threads": torch.get_num_threads(), "python": platform.python_version(), **versions}


def describe_machine():
    return ", ".join(f"{name} {value}" for name, value in machine().items())


def verdict(share_of_target):
    if share_of_target >= 1:
        return "met"
    return "missed by under 5%" if share_of_target >= 0.95 else "MISSED"


def is_chosen(name, patterns):
    """Whether `name` holds every word of some pattern, or there is none."""
    return any(all(word in name for word in pattern.split()) for pattern in patterns or [""])


def table(columns, rows):
    """A table in Markdown."""
    lines = [columns, ["---"] * len(columns), *rows]
    return "".join("| " + " | ".join(map(str, line)) + " |\n" for line in lines)


def newest_line(columns, rows):
    """The last row of a table, with the heading if it is also the first."""
    lines = table(columns, rows[-1:]).splitlines()
    return "\n".join(["", *lines]) if len(rows) == 1 else lines[-1]


def write(name, text, root=RESULTS):
    """Write `root/DEVICE/name.md`, headed by the device and versions."""
    folder = root / re.sub(r"(\(\w+\)|\W)+", "-", machine()["device"]).strip("-")
    folder.mkdir(parents=True, exist_ok=True)
    (folder / f"{name}.md").write_text(f"{describe_machine()}\n\n{text.strip()}\n", encoding="utf-8")
