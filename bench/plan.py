"""The stages of `python -m bench.run`, in order of worth, and the time planned for each."""

import os
from typing import NamedTuple

from bench.case import COMPILED_OP_SECONDS, OP_SECONDS, Case, all_cases
from tridet.diagnostics.workload import all_workloads

CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
ORDER = ("first", "tests", "steps", "ops", "compiled", "graphs", "capture", "settings", "loader", "export")
CHECK_SECONDS = 90
TEST_SECONDS = 240
BASIS = f"""\
These are allowances for one GPU with 16 cores and cold caches. Beside an H100, a model's kernels compiled in half a
minute, and a compiled peer's model in 40 to 120 s.
Checks run side by side, in {CHECK_SECONDS} s together, and the tests in {TEST_SECONDS} s. Timings run one at a time.
An op is allowed {OP_SECONDS} s, and {COMPILED_OP_SECONDS} s more for a compiled peer; a whole step from 10 to 120 s.
Anything that takes a minute more than twice its allowance is stopped."""


class Check(NamedTuple):
    """A command that passes or fails. Those of a stage run side by side, before its timings."""

    name: str
    arguments: list[str]  # of `python`
    planned_seconds: int


class Stage(NamedTuple):
    name: str
    checks: list[Check]
    cases: list[Case]

    @property
    def planned_seconds(self):
        checking = max((check.planned_seconds for check in self.checks), default=0)
        return checking + sum(case.planned_seconds for case in self.cases)


def time_limit(item):
    """Of a check, or of each contender in a case."""
    return 60 + 2 * item.planned_seconds


def first_checks():
    commands = {
        " ".join([model, "learns", *flags]): ["-m", "bench.learning", model, *flags]
        for flags in ([], ["--capture"])
        for model in ("fcos_tiny", "faster_rcnn_tiny")
    }
    commands |= {f"tridet check {entry.name}": ["-m", "tridet", "check", entry.name] for entry in all_workloads()}
    return [Check(name, arguments, CHECK_SECONDS) for name, arguments in commands.items()]


def suite_check():
    """All but cross-compiling, which needs no GPU. A test that hangs ends its worker, which xdist then replaces."""
    arguments = ["-m", "pytest", "tests", "-q", "--tb=short", "-m", "not cross_compile", f"-n{min(CORES, 16)}"]
    arguments += ["--dist=worksteal", "-o", "faulthandler_timeout=180", "-o", "faulthandler_exit_on_timeout=true"]
    return Check("the tests", arguments, TEST_SECONDS)


def stages(device):
    """Without a GPU there are only timings: `pytest` checks the rest."""
    on_gpu = device.type == "cuda"
    checks = {"first": first_checks(), "tests": [suite_check()]} if on_gpu else {}
    cases = {name: [] for name in ORDER}
    for case in sorted(all_cases(), key=lambda case: ORDER.index(case.stage)):
        if case.peers(device):
            cases["first" if on_gpu and case.headline else case.stage].append(case)
    return [Stage(name, checks.get(name, []), cases[name]) for name in ORDER if name in checks or cases[name]]
