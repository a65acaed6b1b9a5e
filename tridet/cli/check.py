"""`tridet check`."""

from __future__ import annotations

import argparse
import os
import sys

import torch


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("names", nargs="*", metavar="NAME", help="only the ops whose names contain one of these")
    parser.add_argument("--thorough", action="store_true", help="every dtype and layout; on a GPU, training sizes too")


def run(arguments: argparse.Namespace) -> int:
    device = torch.device("cuda", torch.cuda.current_device()) if torch.cuda.is_available() else torch.device("cpu")
    if device.type == "cpu" and "triton" not in sys.modules:
        os.environ["TRITON_INTERPRET"] = "1"  # Triton reads it when imported, as it is by the lines below
    from tridet.diagnostics.check import environment, failures, settings_to_check
    from tridet.diagnostics.workload import all_workloads
    from tridet.runtime.backend import HAS_TRITON, why_no_kernels

    workloads = [entry for entry in all_workloads() if any(name in entry.name for name in arguments.names or [""])]
    if not workloads:
        raise ValueError(f"no op has such a name; they are {', '.join(entry.name for entry in all_workloads())}")
    for name, value in environment(device).items():
        print(f"{name:12} {value}")
    if not HAS_TRITON:
        print("\nWithout Triton there are no kernels to check: every op runs its PyTorch reference.")
        return 0
    if device.type == "cuda" and why_no_kernels(device):
        print("\nThe kernels cannot run here, so every op runs in PyTorch, more slowly.")
        return 1
    how = "in Triton's interpreter" if os.environ.get("TRITON_INTERPRET") == "1" else "on the GPU"
    print(f"\nKernels against their references, {how}:", flush=True)
    failed = 0
    for workload in workloads:
        lines = failures(workload, settings_to_check(workload, device, arguments.thorough))
        status = "FAILED" if lines else "ok"
        print(f"  {status:6} {workload.name}", *lines, sep="\n    ", flush=True)
        failed += bool(lines)
    print(f"{failed} of {len(workloads)} failed" if failed else f"All {len(workloads)} agree")
    return int(failed > 0)
