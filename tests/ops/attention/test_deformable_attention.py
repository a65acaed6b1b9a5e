"""`deformable_attention` beside `grid_sample` in float64."""

import pytest
import torch

import tridet
from bench.cases.detr import with_grid_sample
from bench.harness.cost import count
from tridet.diagnostics.agreement import assert_agree
from tridet.ops.attention.deformable_attention import deformable_attention

SHAPES = [(5, 7), (1, 3)]
POINTS = (2, 1)


def inputs(device, shapes=SHAPES, points=POINTS, images=1, queries=5, heads=2, channels=4, dtype=torch.float32):
    """A quarter of the points lie outside, and some weights are negative."""
    value = torch.randn(images, sum(height * width for height, width in shapes), heads, channels).to(dtype)
    samples = (images, queries, heads, sum(points))
    return [x.to(device) for x in (value, 1.4 * torch.rand(*samples, 2) - 0.2, torch.randn(samples))]


def results(function, tensors, upstream=None, shapes=SHAPES, points=POINTS):
    value, locations, weights = leaves = [x.detach().requires_grad_() for x in tensors]
    out = function(value, shapes, locations, weights, points)
    if upstream is None:
        upstream = torch.randn(out.shape, generator=torch.Generator().manual_seed(1)).bfloat16()
    return out, *torch.autograd.grad(out, leaves, upstream.to(out))


def assert_like_grid_sample(tensors, **options):
    ours = results(deformable_attention, tensors, **options)
    theirs = results(with_grid_sample, [x.double() for x in tensors], **options)
    for name, actual, expected in zip(("out", "value", "locations", "weights"), ours, theirs):
        assert_agree(actual, expected.to(actual.dtype), name=name)


@pytest.mark.parametrize(
    ("shapes", "points", "sizes"),
    [
        (SHAPES, POINTS, {"images": 2, "queries": 3, "channels": 6}),
        ([(4, 1), (2, 2), (1, 1)], (1, 0, 2), {"heads": 1, "queries": 33, "dtype": torch.bfloat16}),
    ],
)
def test_equals_grid_sample(every_backend, device, shapes, points, sizes):
    assert_like_grid_sample(inputs(device, shapes, points, **sizes), shapes=shapes, points=points)


def test_levels_may_be_a_dimension_and_strides_are_free(backend, device):
    value, locations, weights = inputs(device, points=(2, 2))
    expected = with_grid_sample(value, SHAPES, locations, weights, (2, 2))
    strided = value.transpose(1, 2).contiguous().transpose(1, 2)
    out = deformable_attention(strided, SHAPES, locations.unflatten(3, (2, 2)), weights.unflatten(3, (2, 2)))
    assert_agree(out, expected)


@pytest.mark.parametrize("size", [0.0, 1e-25, 1e30])
def test_fixed_point_follows_the_size_of_the_gradient(kernels, device, size):
    assert_like_grid_sample(inputs(device, heads=1), upstream=(size * torch.randn(1, 5, 4)).float())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_one_cell_can_take_every_gradient_without_overflow(kernels, device, dtype):
    tensors = [torch.ones(1, 1, 1, 2, dtype=dtype), torch.full((1, 40, 1, 1, 2), 0.5), torch.ones(1, 40, 1, 1)]
    upstream = torch.tensor([1.59375, -1.59375]).expand(1, 40, 2)  # the sum is just under a power of two
    _, gradient, *_ = results(deformable_attention, [x.to(device) for x in tensors], upstream, [(1, 1)], (1,))
    assert gradient.flatten().tolist() == [63.75, -63.75]


def test_the_values_gradient_does_not_depend_on_the_order_of_the_queries(kernels, device):
    value, locations, weights = inputs(device, queries=16, heads=1)
    upstream = torch.randn(1, 16, 4)
    first = results(deformable_attention, [value, locations, weights], upstream)[1]
    second = results(deformable_attention, [value, locations.flip(1), weights.flip(1)], upstream.flip(1))[1]
    assert torch.equal(first, second)


def test_far_locations_are_outside_and_nan_stays_in_its_query(every_backend, device):
    value, locations, weights = inputs(device, heads=1)
    locations[0, :4, 0, 0, 0] = 5.0
    expected = results(with_grid_sample, [value, locations, weights])
    locations[0, :4, 0, 0, 0] = torch.tensor([torch.nan, torch.inf, -torch.inf, 1e30])
    out, value_gradient, *others = results(deformable_attention, [value, locations, weights])
    assert out[0, 0].isnan().all()
    assert_agree(value_gradient, expected[1])
    for actual, wanted in zip((out, *others), (expected[0], *expected[2:])):
        assert_agree(actual[:, 1:], wanted[:, 1:])


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_a_gradient_that_is_not_finite_reaches_only_its_own_head(backend, device, bad):
    value, locations, weights = inputs(device)
    upstream = torch.ones(1, 5, 8)
    upstream[0, 2, 1] = bad
    gradient = results(deformable_attention, [value, locations.clamp(0, 1), weights], upstream)[1]
    assert not gradient[:, :, 0].isfinite().all()
    assert gradient[:, :, 1].isfinite().all()


@pytest.mark.parametrize("sizes", [{"images": 0}, {"queries": 0}])
def test_nothing_to_attend_gives_zero_gradients(every_backend, device, sizes):
    tensors = inputs(device, **sizes)
    out, gradient, *_ = results(deformable_attention, tensors)
    assert out.shape == (*tensors[1].shape[:2], 8)
    assert torch.equal(gradient, torch.zeros_like(tensors[0]))


def test_five_launches_and_no_sync(kernels, device):
    value, locations, weights = leaves = [x.requires_grad_() for x in inputs(device)]
    upstream = torch.ones(1, 5, 8, device=device)
    attend = lambda: deformable_attention(value, SHAPES, locations, weights, POINTS)  # noqa: E731
    cost = count(lambda: torch.autograd.grad(attend(), leaves, upstream))
    assert (cost.launches, cost.syncs) == (5, 0)


@pytest.mark.slow
def test_compiles_as_one_graph(backend, device):
    tensors = inputs(device)
    compiled = torch.compile(deformable_attention, fullgraph=True, backend="aot_eager")
    for actual, expected in zip(results(compiled, tensors), results(deformable_attention, tensors)):
        assert_agree(actual, expected)


def test_the_reference_has_second_derivatives():
    tensors = [x.double().requires_grad_() for x in inputs("cpu", [(2, 2)], (1,), queries=2, heads=1, channels=1)]
    with tridet.backend("reference"):
        assert torch.autograd.gradgradcheck(lambda v, x, w: deformable_attention(v, [(2, 2)], x, w, (1,)), tensors)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"level_shapes": [(5, 7), (1, 2)]}, ValueError, "37 cells, but value has 38"),
        ({"level_shapes": torch.tensor(SHAPES)}, TypeError, "list of"),
        ({"level_shapes": [(38, 1), (0, 3)]}, ValueError, "positive height and width"),
        ({"points": (3,)}, ValueError, "each of the 2 levels"),
        ({"points": None}, ValueError, r"locations must be \[1, Q, 2, 2, P, 2\]"),
        ({"weights": torch.ones(1, 5, 2, 4)}, ValueError, r"weights must be \[1, 5, 2, 3\]"),
        ({"value": torch.ones(1, 38, 2, 4, dtype=torch.int32)}, TypeError, "value must be float32"),
    ],
)
def test_bad_input_is_named(change, error, message):
    arguments = dict(zip(("value", "locations", "weights"), inputs("cpu")), level_shapes=SHAPES, points=POINTS)
    with pytest.raises(error, match=message):
        deformable_attention(**arguments | change)
