"""Makes `pytest --benchmark-only` collect the benchmarks and nothing else, and a plain `pytest` leave them out."""

import tridet
from bench import BENCHMARKS, report
from bench.case import all_cases
from bench.timing import default_device


def pytest_addoption(parser):
    parser.getgroup("benchmark").addoption(
        "--benchmark-all", action="store_true", help="As --benchmark-only, with every case and not only the headlines."
    )


def pytest_configure(config):
    config.option.benchmark_only |= config.option.benchmark_all


def pytest_report_header(config):
    if not config.option.benchmark_only:
        return None
    scope = "every case" if config.option.benchmark_all else "the headline cases (--benchmark-all has every case)"
    return [f"timing {scope}", report.describe_machine()]


def pytest_ignore_collect(collection_path, config):
    if config.option.benchmark_only:
        ignored = not BENCHMARKS.is_relative_to(collection_path.resolve())
    else:
        ignored = collection_path.resolve() == BENCHMARKS
    return ignored or None  # False would overrule pytest's own reasons to ignore a path


def pytest_generate_tests(metafunc):
    if metafunc.definition.path.resolve() == BENCHMARKS:
        device = default_device()
        rows = benchmark_rows(device, every_case=metafunc.config.option.benchmark_all)
        metafunc.parametrize("case, contender, device", [(*row, device) for row in rows.values()], ids=list(rows))


def pytest_collection_modifyitems(config, items):
    """Deselect what was named on the command line but is of the other kind, so that timing nothing is no success."""
    wanted = {item: (item.path.resolve() == BENCHMARKS) == config.option.benchmark_only for item in items}
    config.hook.pytest_deselected(items=[item for item in items if not wanted[item]])
    items[:] = [item for item in items if wanted[item]]


def pytest_benchmark_update_machine_info(machine_info):
    machine_info.update(report.machine())
    # The clock rate changes from run to run, and `--benchmark-compare` would take that for another machine.
    machine_info["cpu"] = {key: value for key, value in machine_info["cpu"].items() if not key.startswith("hz_")}


def pytest_benchmark_update_commit_info(commit_info):
    commit_info["version"] = tridet.__version__


def benchmark_rows(device, every_case):
    """Each (case, contender) to time, by name. Cases that differ only in their peers share tridet's rows."""
    cases = [case for case in all_cases() if case.peers(device) and (every_case or case.is_headline(device))]
    return {
        f"{case.title}: {contender}": (case, contender)
        for case in cases
        for contender in (*case.variants, *case.peers(device))
    }
