"""The benchmarks, as pytest-benchmark runs them. `bench/plugin.py` chooses the rows, from those in `bench/cases`."""

from bench.timing import time_contender


def test_speed(benchmark, case, contender, device, pytestconfig):
    benchmark.group = case.title
    benchmark.name = f"{case.name}: {contender}"
    benchmark.fullname = f"{case.title}: {contender}"  # by which `--benchmark-compare` matches rows
    benchmark.params = {"case": case.name, "size": case.size, "contender": contender}
    time_contender(
        benchmark,
        case,
        contender,
        device,
        min_rounds=pytestconfig.getoption("benchmark_min_rounds"),
        max_seconds=float(pytestconfig.getoption("benchmark_max_time")),
    )
