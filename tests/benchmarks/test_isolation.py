"""An error, a crash or a hang costs only itself."""

import os
import sys
import time

import pytest

from bench.isolation import Failed, Worker, run_command


@pytest.mark.parametrize(
    ("work", "limit", "message"),
    [((int, "x"), 60, "ValueError"), ((os._exit, 7), 60, "exit code 7"), ((time.sleep, 600), 0.1, "stopped after")],
    ids=["error", "crash", "hang"],
)
def test_a_worker_is_kept_until_it_fails_and_then_replaced(work, limit, message):
    with Worker() as worker:
        first = worker.call(os.getpid, limit=60)
        assert worker.call(os.getpid, limit=60) == first != os.getpid()
        with pytest.raises(Failed, match=message):
            worker.call(*work, limit=limit)
        with pytest.raises(ProcessLookupError):
            os.kill(first, 0)
        assert worker.call(abs, -3, limit=60) == 3


@pytest.mark.parametrize(
    ("ending", "limit", "message"),
    [("raise SystemExit(3)", 60, "exit code 3"), ("time.sleep(600)", 3, "stopped after")],
    ids=["error", "hang"],
)
def test_a_failed_command_keeps_its_output(ending, limit, message):
    with pytest.raises(Failed, match=f"(?s)^so far.*{message}"):
        run_command([sys.executable, "-Suc", f"import time; print('so far'); {ending}"], limit)
