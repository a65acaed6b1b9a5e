"""The plan, and what a run reports."""

import os
import re
import time
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from bench import plan, run
from bench.case import Case
from bench.timing import Timing

GPU = torch.device("cuda")


def test_the_plan_for_a_gpu_fits_its_limits():
    stages = plan.stages(GPU)
    minutes = [stage.planned_seconds / 60 for stage in stages]
    assert minutes[0] < 5
    assert max(minutes) < 10
    assert sum(minutes) < 45
    assert all(plan.time_limit(check) < 9.5 * 60 for stage in stages for check in stage.checks)
    assert [case.name for case in stages[0].cases[:2]] == ["fcos training", "faster_rcnn training"]


@pytest.mark.parametrize("device", [GPU, torch.device("cpu")], ids=str)
def test_each_peer_is_built_once_and_has_graphs_only_if_tridet_does(device):
    cases = [case for stage in plan.stages(device) for case in stage.cases]
    builds = Counter((case.name, case.size, peer) for case in cases for peer in case.peers(device))
    assert set(builds.values()) == {1}
    # The capture stage shows the gain over the stock model too. A loader's contenders are named for their loading.
    for case in [case for case in cases if case.stage not in ("capture", "loader")]:
        assert {name.endswith("with graphs") for name in (*case.variants, *case.peers(device))} == {case.graphs}


@pytest.mark.parametrize(
    ("ours", "cells"),
    [
        (Timing(1, 50 * 2**20), ["4.00x", "2x met", "50% of 100 MiB, 60% met"]),
        (Timing(3, 70 * 2**20), ["1.33x", "2x MISSED", "70% of 100 MiB, 60% MISSED"]),
        (Timing(2.05), ["1.95x", "2x missed by under 5%", ""]),
    ],
)
def test_speed_and_memory_get_verdicts(ours, cells):
    assert run.compare(ours, Timing(4, 100 * 2**20), target=2, memory_target=0.6) == cells


def test_a_variant_without_a_target_gets_a_speed_up_and_no_verdict():
    case = Case("planted", planted, {}, cpu={"peer": 2}, variants=("held", "shown"), without_target=("shown",))
    page = run.Page("planted", None)
    run.run_case(case, torch.device("cpu"), SimpleNamespace(call=lambda *_, limit: Timing(1)), page)
    assert [row[5:7] for row in page.tables[run.TIMING_COLUMNS]] == [["1.00x", "2x MISSED"], ["1.00x", ""]]


def test_a_failed_check_is_recorded_and_the_others_run(tmp_path):
    checks = [plan.Check("bad", ["-Sc", "raise SystemExit('why')"], 1), plan.Check("good", ["-Sc", "print(6 * 7)"], 1)]
    assert run.run_stages([plan.Stage("planted", checks, [])], torch.device("cpu"), tmp_path) == ["bad"]
    text = next(tmp_path.glob("*/planted.md")).read_text(encoding="utf-8")
    assert "| good | passed | 42 |" in text
    assert "| bad | FAILED |" in text
    assert "    why\n" in text


def planted(contender, s, folder):
    def read_earlier_rows():
        assert "| before |" in next(Path(folder).glob("*/planted.md")).read_text(encoding="utf-8")

    calls = {
        "raises": lambda: 1 / 0,
        "crashes": lambda: os._exit(9),
        "hangs": lambda: time.sleep(600),
        "reads": read_earlier_rows,
    }
    return calls.get(contender, lambda: None)


@pytest.mark.slow
def test_rows_are_written_as_they_finish_and_outlive_failures(tmp_path, monkeypatch):
    monkeypatch.setattr(plan, "time_limit", lambda case: 5 if case.name == "hang" else 300)
    peers = {"before": ["fine", "reads"], "hang": ["hangs"], "others": ["raises", "crashes", "last"]}
    cases = [Case(name, planted, {"folder": tmp_path}, cpu=dict.fromkeys(names)) for name, names in peers.items()]
    failed = run.run_stages([plan.Stage("planted", [], cases)], torch.device("cpu"), tmp_path)
    assert [name.split()[-1] for name in failed] == ["hangs", "raises", "crashes"]
    text = next(tmp_path.glob("*/planted.md")).read_text(encoding="utf-8")
    timed = dict(re.findall(r"\| [\d.]+ \| (\w+) \| (\d|FAILED)", text))
    assert [peer for peer, start in timed.items() if start != "FAILED"] == ["fine", "reads", "last"]
    assert len(timed) == 6
    for cause in ("stopped after 5 seconds", "ZeroDivisionError", "exit code 9"):
        assert cause in text
