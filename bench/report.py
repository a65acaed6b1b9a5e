"""Turns timings into the table of tridet against each peer."""

import platform
from importlib import metadata

import torch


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


def _timing(row):
    text = f"{row['seconds'] * 1e3:.3f}"
    if row["items"]:
        text += f" ({row['items'] / row['seconds']:.1f} images/s)"
    if "device_seconds" in row:
        text += f" [device {row['device_seconds'] * 1e3:.3f}, peak {row['peak_bytes'] / 2**20:.0f} MiB]"
    if "of_copy_bandwidth" in row:
        text += f" {row['of_copy_bandwidth']:.0%} of copy bandwidth"
    return text


def table(rows):
    """Markdown lines. A row is one contender's median `seconds` with the benchmark's extra info."""
    ours = {(row["op"], row["size"]): row for row in rows if row["contender"] == "tridet"}
    cells = [["Op", "Size", "tridet, ms", "Peer", "Peer, ms", "Speed-up", "Target"]]
    for peer in rows:
        mine = ours.get((peer["op"], peer["size"]))
        if mine is None or peer is mine:
            continue
        ratio, target = peer["seconds"] / mine["seconds"], peer["target"]
        verdict = "" if target is None else f"{target:g}x " + ("met" if ratio >= target else "MISSED")
        cells.append(
            [peer["op"], peer["size"], _timing(mine), peer["contender"], _timing(peer), f"{ratio:.2f}x", verdict]
        )
    widths = [max(map(len, column)) for column in zip(*cells)]
    cells.insert(1, ["-" * width for width in widths])
    return ["| " + " | ".join(cell.ljust(width) for cell, width in zip(line, widths)) + " |" for line in cells]
