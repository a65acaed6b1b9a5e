"""Checks and times tridet on this machine, in order of worth, and writes bench/results/DEVICE/STAGE.md.

The timings are those of `pytest --benchmark-all`, made one row at a time in another process. Each row is printed and
written as it finishes. One that fails, crashes or hangs is recorded, and the rest go on.
"""

import argparse
import os
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path

import torch

from bench import ROOT, plan, report
from bench.isolation import Failed, Worker, run_command
from bench.single_row import time_row
from bench.timing import default_device

CHECK_COLUMNS = ("Check", "Result", "Last line")
TIMING_COLUMNS = ("Case", "Size", "tridet, ms", "Peer", "Peer, ms", "Speed-up", "Target", "Share of the peer's memory")
CHECK_ENVIRONMENT = {
    "PYTHONPATH": os.pathsep.join(sys.path),
    "PYTHONUNBUFFERED": "1",
    "OMP_NUM_THREADS": "1",
    # Checks share the GPU, so what they tune is noise, which the timings must not find on disk.
    "TRITON_CACHE_DIR": str(ROOT / ".benchmarks" / "triton"),
    "TORCHINDUCTOR_CACHE_DIR": str(ROOT / ".benchmarks" / "inductor"),
}


class Page:
    """A stage's results so far. Each is printed and, unless `folder` is None, saved at once."""

    def __init__(self, name, folder):
        self.name = name
        self.folder = folder
        self.tables = {}
        self.failures = {}

    def add_row(self, columns, row):
        self.tables.setdefault(columns, []).append(row)
        print(report.newest_line(columns, self.tables[columns]), flush=True)
        self._save()

    def add_failure(self, name, error):
        self.failures[name] = f"Failed: {name}\n\n{textwrap.indent(str(error).strip(), '    ')}\n"
        print(self.failures[name], file=sys.stderr, flush=True)
        self._save()

    def _save(self):
        if self.folder is not None:
            tables = [report.table(columns, rows) for columns, rows in self.tables.items()]
            report.write(self.name, "\n".join([*tables, *self.failures.values()]), self.folder)


def run_checks(checks, page):
    def run(check):
        command = [sys.executable, *check.arguments]
        return run_command(command, plan.time_limit(check), cwd=ROOT, env=os.environ | CHECK_ENVIRONMENT)

    pool = ThreadPoolExecutor(plan.CORES)
    try:
        names = {pool.submit(run, check): check.name for check in checks}
        for finished in as_completed(names):
            try:
                page.add_row(CHECK_COLUMNS, [names[finished], "passed", finished.result().rpartition("\n")[2]])
            except Failed as error:
                page.add_row(CHECK_COLUMNS, [names[finished], "FAILED", ""])
                page.add_failure(names[finished], error)
    finally:
        pool.shutdown(cancel_futures=True)


def run_case(case, device, worker, page):
    def time(contender):
        try:
            return worker.call(time_row, case, contender, device, limit=plan.time_limit(case))
        except Failed as error:
            page.add_failure(f"{case.name}, {case.size}: {contender}", error)
            return None

    variants = {variant: time(variant) for variant in case.variants}
    for peer, target in case.peers(device).items():
        theirs = time(peer)
        for variant, ours in variants.items():
            name = case.name if variant == "tridet" else f"{case.name}, {variant}"
            variant_target = None if variant in case.without_target else target
            verdicts = compare(ours, theirs, variant_target, case.memory_target) if ours and theirs else ["", "", ""]
            page.add_row(TIMING_COLUMNS, [name, case.size, describe(ours), peer, describe(theirs), *verdicts])


def describe(timing):
    if timing is None:
        return "FAILED"
    parts = [f"{timing.seconds * 1e3:.3f}"]
    if timing.device_seconds:
        parts.append(f"device {timing.device_seconds * 1e3:.3f}")
    if timing.copy_bandwidth_share:
        parts.append(f"{timing.copy_bandwidth_share:.0%} of copy bandwidth")
    return ", ".join(parts)


def compare(ours, theirs, target, memory_target):
    """The cells for the speed-up, its target and memory."""
    speed_up = theirs.seconds / ours.seconds
    verdict = f"{target:g}x {report.verdict(speed_up / target)}" if target else ""
    memory = ""
    if ours.peak_bytes and theirs.peak_bytes:
        share = ours.peak_bytes / theirs.peak_bytes
        memory = f"{share:.0%} of {theirs.peak_bytes / 2**20:.0f} MiB"
        if memory_target:
            memory += f", {memory_target:.0%} {report.verdict(memory_target / share)}"
    return [f"{speed_up:.2f}x", verdict, memory]


def run_stages(stages, device, folder):
    """Returns the names of what failed."""
    failed = []
    for stage in stages:
        print(f"\n== {stage.name}", flush=True)
        page = Page(stage.name, folder)
        run_checks(stage.checks, page)
        with Worker() as worker:
            for case in stage.cases:
                run_case(case, device, worker, page)
        failed += page.failures
    return failed


def narrowed(stage, patterns):
    return stage._replace(
        checks=[check for check in stage.checks if report.is_chosen(check.name, patterns)],
        cases=[case for case in stage.cases if report.is_chosen(f"{case.name} {case.size}", patterns)],
    )


def show_plan(stages, device):
    on_gpu = device.type == "cuda"
    for stage in stages:
        print(f"{stage.name}: {stage.planned_seconds / 60:.1f} minutes" if on_gpu else stage.name)
        for check in stage.checks:
            print(f"  {check.name}")
        for case in stage.cases:
            print(f"  {case.name}, {case.size}" + (f": {case.planned_seconds} s" if on_gpu else ""))
    if on_gpu:
        print(f"In all: {sum(stage.planned_seconds for stage in stages) / 60:.1f} minutes.\n\n{plan.BASIS}")


def main(argv=None):
    parser = argparse.ArgumentParser("python -m bench.run", description=__doc__)
    parser.add_argument("stages", nargs="*", metavar="STAGE", help="default: all")
    parser.add_argument("-k", action="append", metavar="WORDS", help="only the rows that hold all these words")
    parser.add_argument("--list", action="store_true", help="show the plan, and run nothing")
    parser.add_argument("--device", choices=["cpu", "cuda"], default=default_device().type)
    parser.add_argument("--out", type=Path, help="in place of bench/results, to which -k writes nothing")
    arguments = parser.parse_args(argv)
    device = torch.device(arguments.device)
    known = {stage.name: stage for stage in plan.stages(device)}
    if unknown := set(arguments.stages) - set(known):
        parser.error(f"there is no stage {min(unknown)} on {device}; choose from {', '.join(known)}")
    stages = [narrowed(known[name], arguments.k) for name in arguments.stages or known]
    stages = [stage for stage in stages if stage.checks or stage.cases]
    if not stages:
        parser.error("no row holds those words: see --list")
    if arguments.list:
        return show_plan(stages, device)
    if device != default_device():
        parser.error(f"only --list works for {device} here; to hide a GPU, set CUDA_VISIBLE_DEVICES to nothing")
    failed = run_stages(stages, device, arguments.out or (None if arguments.k else report.RESULTS))
    return "\n  ".join(["Failed:", *failed]) if failed else None


if __name__ == "__main__":
    sys.exit(main())
