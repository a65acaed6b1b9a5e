"""`CudaGraphs` on a stand-in for `torch.cuda`, whose graphs replay the captured work on the captured tensors."""

import contextlib
from types import SimpleNamespace

import pytest
import torch

from tridet.runtime.graphs import EAGER_CALLS, CudaGraphs

GIB = 2**30
PEAK = 2 * GIB  # of one call of the work


class Card:
    """8 GiB, of which 1 holds a model, and 4 are cached from an evaluation."""

    def __init__(self):
        self.cached = 4 * GIB
        self.others = 0
        self.pool = 0
        self.peak = 7 * GIB  # of something earlier
        self.recording = None
        self.done = []  # how each call of the work ran

    def work(self, batch):
        result = torch.empty_like(batch["x"][0])
        launch = lambda: torch.mul(batch["x"][0], 2, out=result)  # noqa: E731
        if self.recording is None:
            launch()
            self.peak = max(self.peak, GIB + PEAK)
            self.done.append("eager")
        else:
            self.recording.replay = lambda: (launch(), self.done.append("replay"))
            self.pool = PEAK
        return (result,)

    @contextlib.contextmanager
    def graph(self, graph, **options):
        self.recording = graph
        yield
        self.recording = None


@pytest.fixture
def card(monkeypatch):
    card = Card()
    stream = SimpleNamespace(wait_stream=lambda other: None)
    for name, stand_in in {
        "Stream": lambda device: stream,
        "current_stream": lambda: stream,
        "stream": contextlib.nullcontext,
        "device": contextlib.nullcontext,
        "graph_pool_handle": object,
        "CUDAGraph": SimpleNamespace,
        "graph": card.graph,
        "memory_allocated": lambda: GIB,
        "max_memory_allocated": lambda: card.peak,
        "reset_peak_memory_stats": lambda: setattr(card, "peak", GIB),
        "empty_cache": lambda: setattr(card, "cached", 0),
        "mem_get_info": lambda: (7 * GIB - card.cached - card.pool - card.others, 8 * GIB),
    }.items():
        monkeypatch.setattr(torch.cuda, name, stand_in)
    return card


def run_two_shapes(card, room):
    lines = []
    graphs = CudaGraphs(torch.device("cuda"), lines.append)
    graphs.device = torch.device("cpu")
    inputs = [torch.rand(length) for length in (2, 3) for _ in range(EAGER_CALLS + 2)]
    originals = [x.clone() for x in inputs]
    results = [graphs.run(card.work, {"x": [x, None]}, room) for x in inputs]
    for x, original, (result,) in zip(inputs, originals, results):
        assert torch.equal(x, original)
        assert torch.equal(result, 2 * x)
    return lines


@pytest.mark.parametrize("room", [0, 3])
def test_each_call_works_once_and_neither_the_cache_nor_the_pool_stops_a_capture(room, card):
    lines = run_two_shapes(card, room)
    assert card.done == 2 * (EAGER_CALLS * ["eager"] + 2 * ["replay"])
    assert lines == [f"Batches of {length} are replayed as a CUDA graph" for length in (2, 3)]


def test_a_shape_without_room_stays_eager_and_says_so_once(card):
    card.others = 4 * GIB
    lines = run_two_shapes(card, room=2)
    assert set(card.done) == {"eager"}
    assert len(lines) == 2
    assert "stay eager: a CUDA graph would need room for 4.0 GiB, and 3.0 are free" in lines[0]
