"""Runs the GPU tests and the benchmarks, stage by stage, and writes bench/results/DEVICE/STAGE.md.

    python -m bench.run [--list] [--out DIR] [STAGE ...]

A stage is stopped at 8 minutes, and still reports what it finished.
"""

import argparse
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]
sys.path.append(str(ROOT / "kernels"))  # for an uninstalled checkout
SECONDS = 465  # leaves pytest time to report
TESTS = {
    "tests-kernels": ["tests/kernels", "-m", "not cross_compile"],
    **{f"tests-{name}": [f"tests/ops/test_{name}.py"] for name in ("rois", "losses", "fcos_loss")},
    "tests-nms": ["tests/ops/test_nms.py", "tests/ops/test_matching.py", "tests/detection"],
    "tests-compile": ["tests/ops/test_compile.py", "tests/layers"],
    **{f"tests-{name}": [f"tests/{name}"] for name in ("models", "patch", "training")},
}


def run_pytest(arguments, environment):
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", *arguments]
    with subprocess.Popen(
        command, cwd=ROOT, env=os.environ | environment, stdout=subprocess.PIPE, text=True
    ) as process:
        try:
            output = process.communicate(timeout=SECONDS)[0]
        except subprocess.TimeoutExpired:
            process.send_signal(signal.SIGINT)
            output = process.communicate()[0]
    return process.returncode, output.strip()


def main():
    import torch

    from bench.report import describe_machine, machine
    from bench.table import all_cases

    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    timed = dict.fromkeys(stage for stage, case in all_cases() if case.contenders(device))
    stages = (TESTS if device.type == "cuda" else {}) | {
        stage: ["bench", "--benchmark-only", "-k", f"[{stage}]"] for stage in timed
    }
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("stages", nargs="*", metavar="STAGE", help="default: all")
    parser.add_argument("--list", action="store_true", help="print this device's stages")
    parser.add_argument("--out", type=Path, default=ROOT / "bench" / "results")
    arguments = parser.parse_args()
    if unknown := set(arguments.stages) - set(stages):
        parser.error(f"there is no stage {min(unknown)}; choose from {', '.join(stages)}")
    if arguments.list:
        return print(*stages, sep="\n")
    folder = arguments.out.resolve() / re.sub(r"(\(\w+\)|\W)+", "-", machine()["device"]).strip("-")
    folder.mkdir(parents=True, exist_ok=True)
    failed = []
    for stage in arguments.stages or stages:
        report = folder / f"{stage}.md"
        status, output = run_pytest(stages[stage], {"BENCH_REPORT": str(report)})
        if stage in TESTS:
            report.write_text(f"{describe_machine()}\n\n{output.splitlines()[-1]}\n", encoding="utf-8")
        print(f"== {stage}", output if status else report.read_text(encoding="utf-8"), sep="\n", flush=True)
        failed += [stage] if status else []
    return f"failed or unfinished: {', '.join(failed)}" if failed else None


if __name__ == "__main__":
    sys.exit(main())
