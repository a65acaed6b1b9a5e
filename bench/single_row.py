"""Runs one row of the benchmarks in a pytest session of its own, for `python -m bench.run`."""

import contextlib
import io

import pytest

from bench import BENCHMARKS
from bench.timing import Timing


class _SingleRow:
    """A pytest plugin that supplies one row in place of `bench.plugin`, and keeps its timing."""

    def __init__(self, *row):
        self.row = row
        self.timing = None

    def pytest_generate_tests(self, metafunc):
        metafunc.parametrize("case, contender, device", [self.row], ids=["row"])

    @pytest.hookimpl(tryfirst=True)
    def pytest_benchmark_group_stats(self, benchmarks):
        [result] = benchmarks
        self.timing = Timing(result["median"], **result["extra_info"])


def time_row(case, contender, device):
    """The row's `Timing`. If it fails, the error holds pytest's report."""
    plugin = _SingleRow(case, contender, device)
    arguments = [str(BENCHMARKS), "--benchmark-only", "--noconftest", "-q", "--tb=short", "--capture=no"]
    arguments += ["-p", "no:cacheprovider", "-p", "no:unraisableexception"]  # the latter spends time on garbage
    with contextlib.redirect_stdout(io.StringIO()) as output:
        exit_code = pytest.main(arguments, plugins=[plugin])
    if exit_code != pytest.ExitCode.OK:
        raise RuntimeError(output.getvalue())
    return plugin.timing
