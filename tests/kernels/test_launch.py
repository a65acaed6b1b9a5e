"""When a kernel is compiled and tuned, and what the user is told."""

import importlib.util
import json
import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torchvision

from tests.support.compiling import all_kernels
from tests.support.processes import ENVIRONMENT
from tridet import ops

pytest.importorskip("triton")
import triton

from tridet_kernels.runtime import triton_internals
from tridet_kernels.runtime.launch import kernel
from tridet_kernels.runtime.tuning import MEASURED

on_known_triton = pytest.mark.skipif(not triton_internals.IS_KNOWN, reason="this Triton is past NEWEST_KNOWN")


@pytest.mark.slow
@on_known_triton
def test_compiling_is_announced_and_tuning_happens_once_per_variant(tmp_path):
    environment = ENVIRONMENT | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": os.fspath(tmp_path)}
    command = [sys.executable, "-m", "tests.support.tuning"]
    first, second = (subprocess.run(command, env=environment, text=True, capture_output=True) for _ in range(2))
    assert first.stdout.splitlines() == [
        "small: 4 warps, 0 timings",
        "deterministic: 4 warps, 0 timings",
        "capturing: 4 warps, 0 timings",
        "large: 8 warps, 2 timings",
        "another size: 8 warps, 0 timings",
        "capturing, once tuned: 8 warps, 0 timings",
        "deterministic, once tuned: 4 warps, 0 timings",
        "small, once tuned: 4 warps, 0 timings",
        "another dtype: 8 warps, 2 timings",
    ], first.stderr
    assert second.stdout == first.stdout.replace("2 timings", "0 timings")  # Triton keeps both on disk
    assert [run.stderr.count("tridet is compiling its kernels") for run in (first, second)] == [1, 0]


@pytest.fixture(scope="module")
def scenarios():
    command = [sys.executable, "-m", "tests.support.launching"]
    result = subprocess.run(command, env=ENVIRONMENT | {"TRITON_INTERPRET": "0"}, text=True, capture_output=True)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


@on_known_triton
def test_threads_that_make_a_first_call_at_once_share_one_loaded_binary(scenarios):
    assert scenarios["threads"] == {"loaded": 1, "launches": 9, "of_unloaded_code": 0}


@on_known_triton
def test_a_binary_stays_loaded_when_triton_drops_it(scenarios):
    assert scenarios["dropped"] == {"loaded": 1, "launches": 2, "of_unloaded_code": 0}


@on_known_triton
def test_amd_gets_32_bit_offsets_only_under_2_gib(scenarios):
    assert scenarios["narrow_offsets"] == [True, True, False, True]


@on_known_triton
def test_an_unknown_triton_launches_the_same_arguments_by_its_public_path(scenarios):
    assert scenarios["public"] == scenarios["private"] == [[3, 1, 1, 5], [2, 4, 1, 6], [2, 4, 1, 7]]


@pytest.mark.parametrize(
    "spoil",
    [
        lambda patch: patch.setattr(triton, "__version__", "3.99.0"),
        lambda patch: patch.delattr(triton.JITFunction, "create_binder"),
        lambda patch: patch.delattr(triton, "knobs"),
    ],
)
def test_a_newer_triton_or_one_that_lacks_a_name_is_unknown(spoil, monkeypatch):
    spoil(monkeypatch)
    module = importlib.util.module_from_spec(triton_internals.__spec__)
    triton_internals.__spec__.loader.exec_module(module)
    assert not module.IS_KNOWN


@pytest.mark.skipif(not triton_internals.INTERPRETING, reason="needs the interpreter")
def test_an_interpreter_that_cannot_be_repaired_still_runs_and_says_so(kernels, monkeypatch, caplog):
    monkeypatch.delattr("triton.runtime.interpreter.ReduceOps.generic_reduce")
    triton_internals.say_once.cache_clear()
    boxes = torch.tensor([[0.0, 0, 4, 4], [1, 2, 5, 7]])
    torch.testing.assert_close(ops.box_iou(boxes, boxes), torchvision.ops.box_iou(boxes, boxes))
    assert "cannot repair the interpreter" in caplog.text


@pytest.mark.skipif(not triton_internals.INTERPRETING, reason="needs the interpreter")
def test_threads_can_share_the_interpreter(kernels):
    boxes = torch.tensor([[0.0, 0, 4, 4], [1, 2, 5, 7]]).bfloat16()
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(ops.box_iou, [boxes] * 12, [boxes] * 12))
    torch.testing.assert_close(results, [torchvision.ops.box_iou(boxes.float(), boxes.float())] * 12)


def test_fusing_multiply_and_add_never_rests_on_tritons_default(monkeypatch):
    def empty_kernel():
        pass

    monkeypatch.setattr("tridet_kernels.runtime.launch.KERNELS", {})
    assert [kernel(exact=exact)(empty_kernel).options["enable_fp_fusion"] for exact in (True, False)] == [False, True]


def test_shipped_configs_belong_to_todays_kernels():
    """A stale entry would be passed over in silence, and its kernel tuned again on every user's machine."""
    kernels = all_kernels()
    files = list(MEASURED.glob("*.json"))
    assert files
    for file in files:
        for name, variants in json.loads(file.read_bytes()).items():
            declared = kernels[name]
            for variant, config in variants.items():
                assert config in [candidate.all_kwargs() for candidate in declared.configs], name
                # A variant names, in the kernel's order, each constant that no config sets, and each absent argument.
                values = dict(re.findall(r"(\w+)=(\S*)", variant))
                absent = {key for key, value in values.items() if value == "None"}
                named = (declared.constants - set(config)) | absent
                assert list(values) == [parameter for parameter in declared.parameters if parameter in named], name
