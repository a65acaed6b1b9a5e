"""`Replayer` on a small network: twenty steps equal eager ones whatever the loop does, unless a trap is planted."""

import contextlib
import copy
import pickle
import weakref

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from tridet.patch.capture import Replayer, passes, replayer, snapshot
from tridet.runtime.collector import collector_paused
from tridet.runtime.graphs import EAGER_CALLS, GraphPool
from tridet.runtime.replay import is_replayed

STEPS = 20
pytestmark = pytest.mark.usefixtures("cuda_graphs")


class Network(nn.Module):
    def __init__(self, capture):
        super().__init__()
        self.body = nn.Sequential(nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Dropout(0.2))
        self.first, self.second, self.unused = (nn.Conv2d(4, 1, 1) for _ in range(3))
        self._tridet_replayer = Replayer() if capture else None

    def losses(self, x):
        maps = self.body(x)
        twice = self.first(maps) + self.first(maps * 2)
        return {"first": twice.square().mean(), "second": self.second(maps).sin().mean(), "positive": (maps > 0).sum()}

    def forward(self, x):
        return self._tridet_replayer.run(self, self.losses, x) if self._tridet_replayer else self.losses(x)


class Loop:
    """Plain training. Each method below it is one step of a less plain loop."""

    def __init__(self, capture, device):
        torch.manual_seed(0)
        self.device = device
        self.model = Network(capture).to(device)
        self.held = []  # what the user would see, never copied

    def images(self, side=5):
        return torch.randn(2, 2, side, side, device=self.device)

    def loss(self, side=5):
        losses = self.model(self.images(side))
        self.held.append(losses)
        return losses["first"] + 3 * losses["second"]

    def update(self, set_to_none=True):
        self.held.append([None if x.grad is None else x.grad + 0 for x in self.model.parameters()])
        torch.optim.SGD(self.model.parameters(), 0.05, weight_decay=0.1).step()
        self.model.zero_grad(set_to_none)

    def plain(self, step):
        self.loss().backward()
        self.update()

    def shapes_out_of_order(self, step):
        self.loss(side=4 + step * step % 7 % 3).backward()
        self.update()

    def two_forwards(self, step):
        (self.loss() + self.loss()).backward()
        self.update()

    def accumulating(self, step):
        self.loss().backward()
        if step % 3 == 2:
            self.update(set_to_none=step % 2)

    def keeping_gradients(self, step):
        self.held.append(torch.autograd.grad(self.loss(), list(self.model.body.parameters())))

    def two_backwards(self, step):
        losses = self.model(self.images())
        losses["first"].backward(retain_graph=True)
        self.model(self.images())
        self.held.append([x.grad is None for x in self.model.parameters()])
        losses["second"].backward()
        self.update()

    def one_loss(self, step):
        self.model(self.images())["first" if step % 2 else "second"].backward()
        self.update()

    def skipping_backward(self, step):
        loss = self.model(self.images())["first"]
        if step % 4 != 3:
            loss.backward()
            self.update()

    def input_gradients(self, step):
        images = self.images().requires_grad_(step % 2 == 0)
        self.model(images)["first"].backward()
        self.held.append(images.grad)
        self.update()

    def creating_graph(self, step):
        [gradient] = torch.autograd.grad(self.loss(), self.model.first.weight, create_graph=True)
        self.held[-1] = gradient.detach()

    def evaluating(self, step):
        self.plain(step)
        with torch.inference_mode() if step < 10 else torch.no_grad():
            self.held.append(self.model.eval()(self.images()))
        self.model.train()

    def autocast(self, step):
        with torch.autocast(self.device.type, torch.bfloat16, enabled=step % 4 != 3):
            self.held.append(self.model.first(self.images().repeat(1, 2, 1, 1)))  # fills autocast's cache
            loss = self.loss()
        loss.backward()
        self.update()

    def tensor_hook(self, step):
        if step == 0:
            self.model.first.weight.register_hook(lambda gradient: gradient * 2)
        self.plain(step)

    def changed(self, step, change):
        if step == 8:
            change(self.model)
        self.plain(step)

    def swapping_data(self, step):
        self.changed(step, lambda model: setattr(model.first.weight, "data", model.first.weight.data * 2))

    def converting(self, step):
        self.changed(step, lambda model: model.to(memory_format=torch.channels_last))

    def assigning(self, step):
        self.changed(step, lambda model: model.load_state_dict(copy.deepcopy(model.state_dict()), assign=True))

    def thawing(self, step):
        self.model.body.requires_grad_(step >= 8)
        self.plain(step)

    def new_hook(self, step):
        self.changed(step, lambda model: model.first.register_forward_hook(lambda _, x, y: y * 2))

    def new_setting(self, step):
        self.changed(step, lambda model: setattr(model.body[1], "momentum", 0.5))

    def new_layer(self, step):
        self.changed(step, lambda model: model.body.append(nn.Tanh()))

    def frozen_norm(self, step):
        self.changed(step, lambda model: model.body[1].eval())

    def run(self, name):
        for step in range(STEPS):
            getattr(self, name)(step)
        return self.held, self.model.state_dict(), torch.rand(1, device=self.device)


LOOPS = [
    *("plain", "shapes_out_of_order", "two_forwards", "accumulating", "keeping_gradients", "two_backwards", "one_loss"),
    *("skipping_backward", "input_gradients", "creating_graph", "evaluating", "autocast", "tensor_hook"),
    *("swapping_data", "converting", "assigning", "thawing", "new_hook", "new_setting", "new_layer", "frozen_norm"),
]


def compare(name, device):
    expected = Loop(False, device).run(name)
    loop = Loop(True, device)
    # Two calls that each use a weight twice add its four gradients in another order.
    exactly = {} if name == "two_forwards" else {"rtol": 0, "atol": 0}
    torch.testing.assert_close(loop.run(name), expected, **exactly)
    return loop.model._tridet_replayer.status()


@pytest.mark.parametrize("name", LOOPS)
def test_twenty_steps_equal_eager_ones(name, device):
    status = compare(name, device)
    assert status.replayed >= 6, status


@pytest.fixture
def stand_in(cuda_graphs, device):
    if device.type == "cuda":
        pytest.skip("tests the stand-in, or needs its controls")
    return cuda_graphs


def _aliased_outputs(self, given, forward=passes.Passes.forward):
    forward(self, given)
    return [output.detach() for output in self.outputs]


TRAPS = {
    "two_forwards": (passes.Workspace, "is_claimed", lambda self: False),
    "accumulating": (passes._Packed, "copies", passes._Packed.buffers),
    "plain": (passes.Passes, "forward", _aliased_outputs),
    "swapping_data": (snapshot.Snapshot, "has_moved", lambda self: False),
    "thawing": (snapshot.Snapshot, "has_moved", lambda self: False),
    "assigning": (snapshot.Snapshot, "is_current", lambda self, root: not self.has_moved()),
    "new_hook": (snapshot, "module_dicts", lambda module: []),
    "autocast": (torch, "clear_autocast_cache", lambda: None),
    "tensor_hook": (passes, "_new_leaves", lambda parameters: contextlib.nullcontext()),
    "evaluating": (replayer, "_settings", lambda first: None),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", TRAPS)
def test_the_stand_in_catches_a_planted_trap(name, stand_in, device, monkeypatch):
    expected = Loop(False, device).run(name)
    monkeypatch.setattr(*TRAPS[name])
    if name == "evaluating":
        monkeypatch.setattr(snapshot.Snapshot, "is_current", lambda self, root: True)
    if name == "autocast":
        monkeypatch.setattr(*TRAPS["tensor_hook"])
        monkeypatch.setattr(torch, "clear_autocast_cache", torch._C.clear_autocast_cache)
    with pytest.raises(AssertionError, match=r"not equal|not close|freed memory|None"):
        torch.testing.assert_close(Loop(True, device).run(name), expected)


@pytest.mark.parametrize(
    "work",
    [lambda x: x.sum().item(), lambda x: x.tolist(), torch.nonzero, lambda x: x[x > 0], lambda x: x.new_tensor([1])],
)
def test_the_stand_in_refuses_reads_and_uploads(work, stand_in, device):
    with pytest.raises(RuntimeError, match="during capture"):
        GraphPool(device).capture(lambda: work(torch.ones(2)))


def test_the_stand_in_runs_nothing_until_a_replay_which_poisons_the_pool(stand_in, device):
    pool, x = GraphPool(device), torch.ones(2)
    first, doubled = pool.capture(lambda: x.add_(1) * 2)
    second, tripled = pool.capture(lambda: x * 3)
    assert x.tolist() == [1, 1]
    assert doubled.isnan().all()
    second.replay()
    assert tripled.tolist() == [3, 3]
    first.replay()
    assert doubled.tolist() == [4, 4]
    assert tripled.isnan().all()


class Custom(nn.Identity): ...


OBSTACLES = {
    "its body.4 is custom": lambda model: model.body.append(Custom()),
    "its first has hooks": lambda model: model.first.register_forward_hook(lambda *_: None),
    "its body.2 is compiled, or has a replaced method": lambda model: setattr(model.body[2], "forward", torch.relu),
    "its body.1 reads its count of batches, having no momentum": lambda model: setattr(model.body[1], "momentum", None),
}


@pytest.mark.parametrize("reason", OBSTACLES)
def test_a_module_that_a_graph_cannot_stand_in_for_is_named(reason, device):
    loop = Loop(True, device)
    OBSTACLES[reason](loop.model)
    for step in range(4):
        loop.plain(step)
    assert loop.model._tridet_replayer.status() == (0, 0, {reason: 4})


@pytest.mark.filterwarnings("ignore:Anomaly")
@pytest.mark.parametrize(
    ("context", "reason"),
    [
        (torch.autograd.detect_anomaly, "anomaly detection is on"),
        (torch.autograd.graph.save_on_cpu, "activations were checkpointed or offloaded"),
    ],
)
def test_a_context_that_a_graph_would_pass_over_is_named(context, reason, device):
    loop = Loop(True, device)
    loop.run("plain")
    with context():
        loop.plain(0)
    assert loop.model._tridet_replayer.status().eager[reason] == 1


def test_a_replica_of_data_parallel_is_named_and_not_kept(device):
    loop = Loop(True, device)
    replica = loop.model._replicate_for_data_parallel()
    replica.first = copy.deepcopy(loop.model.first)
    weight = weakref.ref(replica.first.weight)
    replica(loop.images())
    del replica
    assert weight() is None
    assert ["DataParallel" in reason for reason in loop.model._tridet_replayer.status().eager] == [True]


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_the_whole_model_gives_eager_gradients(reentrant, device):
    def gradients(capture):
        loop = Loop(capture, device)
        for _ in range(6):
            checkpoint(
                lambda x: loop.model(x)["first"], loop.images().requires_grad_(), use_reentrant=reentrant
            ).backward()
            loop.update()
        return loop.held

    torch.testing.assert_close(gradients(True), gradients(False), rtol=0, atol=0)


def test_a_failed_capture_leaves_the_results_and_the_generator_as_they_were(device, monkeypatch):
    losses = Network.losses
    monkeypatch.setattr(Network, "losses", lambda self, x: losses(self, x) | {"read": x[x > 0].sum()})
    status = compare("plain", device)
    assert (status.graphs, status.replayed) == (0, 0)
    assert [count for reason, count in status.eager.items() if "a capture failed" in reason] == [STEPS - EAGER_CALLS]


def test_graphs_that_leave_no_room_for_an_eager_call_are_dropped(stand_in, device):
    stand_in.free_bytes = 100
    status = compare("plain", device)
    assert status.eager[replayer.NO_ROOM] == STEPS - EAGER_CALLS
    assert not stand_in.graphs


def test_an_eager_call_that_runs_out_of_memory_drops_the_graphs_and_is_made_again(stand_in, device, monkeypatch):
    losses = Network.losses

    def greedy(self, x):
        result = losses(self, x)
        if x.shape[-1] == 9 and stand_in.graphs:
            raise torch.OutOfMemoryError
        return result

    def step(loop, step):
        loop.loss(side=9 if step == 10 else 5).backward()
        loop.update()

    monkeypatch.setattr(Network, "losses", greedy)
    monkeypatch.setattr(Loop, "plain", step)
    assert compare("plain", device).eager[replayer.NO_ROOM] == 9


def test_a_loss_that_is_still_held_does_not_keep_dropped_graphs(stand_in, device):
    loop = Loop(True, device)
    loop.run("plain")
    loop.model._tridet_replayer.drop()
    assert not stand_in.graphs


def test_the_number_of_graphs_is_bounded(device, monkeypatch):
    monkeypatch.setattr(replayer, "MOST_GRAPHS", 1)
    status = compare("shapes_out_of_order", device)
    assert status.graphs == 1
    assert status.eager["1 other shapes and settings had been captured"]


def test_a_model_that_keeps_changing_is_captured_ever_more_rarely(stand_in, device):
    loop = Loop(True, device)
    for step in range(STEPS):
        if step % 4 == 0:
            loop.model.first.weight.data = loop.model.first.weight.data.clone()
        loop.plain(step)
    assert stand_in.captures == 2  # one forward and one backward


def test_a_second_backward_pass_and_a_second_derivative_raise(device):
    loop = Loop(True, device)
    loop.run("plain")
    loss = loop.loss()
    [gradient] = torch.autograd.grad(loss, loop.model.first.weight, create_graph=True)
    with pytest.raises(RuntimeError, match="first derivatives only"):
        gradient.sum().backward()
    loss.backward()
    with pytest.raises(RuntimeError, match="a second time"):
        loss.backward()


def test_warming_up_and_capturing_are_both_under_graphs(device):
    seen, model, runner = [], nn.Identity(), Replayer()
    for _ in range(EAGER_CALLS + 2):
        runner.run(model, lambda x: (seen.append(is_replayed()), x + 1)[1], torch.ones(1, device=device))
    assert seen == [True] * (EAGER_CALLS + 1)
    assert not is_replayed()


def test_copies_hold_no_graphs_and_a_deleted_model_frees_its_own(device):
    loop = Loop(True, device)
    loop.run("plain")
    for other in (copy.deepcopy(loop.model), pickle.loads(pickle.dumps(loop.model))):
        assert other._tridet_replayer.status() == (0, 0, {})
    with collector_paused():
        workspace = weakref.ref(loop.model._tridet_replayer._workspace)
        del loop
        assert workspace() is None


def test_a_module_that_will_never_be_captured_is_not_warmed_up(device):
    """A custom module may checkpoint its layers, which must then choose the same kernels in the backward pass."""
    seen, model = [], nn.Sequential(Custom())
    Replayer().run(model, lambda x: seen.append(is_replayed()), torch.ones(1, device=device))
    assert seen == [False]


def test_a_capture_waits_for_the_profiler_to_end(device):
    loop = Loop(True, device)
    for step in range(EAGER_CALLS):
        loop.plain(step)
    with torch.autograd.profiler.profile(record_shapes=True):
        loop.plain(0)
    assert loop.model._tridet_replayer.status().eager["no graph is captured while the profiler runs"] == 1
    loop.plain(0)
    assert loop.model._tridet_replayer.status().replayed == 1
