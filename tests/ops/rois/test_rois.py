"""RoIAlign and RoIPool against torchvision's C++ ops on the CPU."""

import warnings

import pytest
import torch
import torchvision
from hypothesis import given
from hypothesis import strategies as st
from torch.overrides import TorchFunctionMode
from torchvision.models.feature_extraction import get_graph_node_names

import tridet
from bench.harness.cost import count
from tridet import ops
from tridet.cpu import rois as cpu_rois
from tridet.diagnostics.agreement import assert_agree
from tridet.diagnostics.workload import DTYPES, Setting

each_op = pytest.mark.parametrize("name", ["roi_align", "roi_pool"])
ODD = [
    [5.2, 6.1, 5.3, 6.15],  # tiny
    [20, 18, 4, 3],  # inverted
    [-9, -5, 12, 60],  # overhanging
    [90, 90, 99, 120],  # outside
    [7, 7, 7, 7],  # a point
    [1, 2, 6, 9],  # corners that round from a half
]


def mixed_rois(images):
    corner = torch.rand(3, 2) * 24
    boxes = torch.cat([torch.tensor(ODD), torch.cat([corner, corner + torch.rand(3, 2) * 24], 1)])
    return torch.cat([torch.randint(images, (len(boxes), 1)), boxes], 1)[torch.randperm(len(boxes))]


def with_gradient(op, level, *arguments, upstream=None):
    level = level.detach().requires_grad_()
    result = op(level, *arguments)
    if upstream is None:
        upstream = torch.sin(torch.arange(result.numel()) * 1.7).mul(8).round().view(result.shape)
    return result, torch.autograd.grad(result, level, upstream.to(result))[0]


def check(name, level, rois, *arguments, device):
    result, gradient = with_gradient(getattr(ops, name), level.to(device), rois.to(device), *arguments)
    expected = with_gradient(getattr(torchvision.ops, name), level.float().contiguous(), rois, *arguments)
    assert result.is_contiguous()
    assert result.dtype == gradient.dtype == level.dtype
    assert_agree(result, expected[0].to(level.dtype))
    assert_agree(gradient, expected[1].to(level.dtype))


def random_map(seed, channels, dtype, channels_last):
    torch.manual_seed(seed)
    level = torch.randn(2, channels, 11, 14).to(dtype)
    return level.contiguous(memory_format=torch.channels_last) if channels_last else level


MAPS = st.builds(random_map, st.integers(0, 999), st.sampled_from([1, 5, 16]), st.sampled_from(DTYPES), st.booleans())
SIZES = st.sampled_from([1, 2, (3, 5), 7, (9, 8)])


@given(level=MAPS, size=SIZES, ratio=st.sampled_from([-1, 0, 1, 2, 3]), aligned=st.booleans())
def test_roi_align(every_backend, device, level, size, ratio, aligned):
    check("roi_align", level, mixed_rois(2), size, 0.5, ratio, aligned, device=device)


@given(level=MAPS, size=SIZES)
def test_roi_pool(every_backend, device, level, size):
    level = level[..., :5, :7].round()  # whole numbers, so that maxima tie
    check("roi_pool", level, mixed_rois(2)[:6], size, 0.25, device=device)


@pytest.mark.parametrize(
    ("name", "arguments"), [("roi_align", (1, 1.0, 1)), ("roi_align", (1, 1.0, 0)), ("roi_pool", (1,))]
)
@pytest.mark.slow
def test_more_rois_on_a_tile_than_one_scan_holds(name, arguments, backend, device):
    rois = torch.cat([torch.zeros(270, 1), torch.rand(270, 2), 1 + torch.rand(270, 2)], 1)
    rois[5:200, 1:] += 20  # these have no bins near the tile
    check(name, torch.randn(1, 2, 2, 2), rois, *arguments, device=device)


@pytest.mark.parametrize("aligned", [False, True])
def test_adaptive_bins_of_many_cells(aligned, every_backend, device):
    rois = torch.tensor([[0, -30.3, -2.2, 45.1, 9.7], [0, 0.4, 0.3, 20.6, 12.2], [0, 3.5, -20, 4.5, 40]])
    check("roi_align", torch.randn(1, 2, 13, 21), rois, (1, 2), 1.0, -1, aligned, device=device)


@each_op
def test_more_channels_than_one_program_takes(name, kernels, device):
    check(name, torch.randn(1, 515, 2, 2).round(), torch.tensor([[0, 0.2, 0.3, 1.4, 1.1]]), 2, device=device)


def test_half_precision_does_not_round_the_weights(backend, device):
    """The two RoIs' gradients nearly cancel, which leaves what rounding would lose."""
    rois = torch.tensor([[0, 0.3, 0.3, 2.3, 2.3], [0, 0.304, 0.3, 2.304, 2.3]])
    level = torch.zeros(1, 1, 4, 4)
    upstream = torch.tensor([1.0, -1]).view(2, 1, 1, 1)
    arguments = (1, 1.0, 1)
    _, gradient = with_gradient(
        ops.roi_align, level.bfloat16().to(device), rois.to(device), *arguments, upstream=upstream
    )
    _, expected = with_gradient(torchvision.ops.roi_align, level, rois, *arguments, upstream=upstream)
    assert_agree(gradient, expected.bfloat16())


def test_roi_pool_skips_nan_and_minus_infinity(every_backend, device):
    level = torch.tensor([[torch.nan, 2, torch.nan, -torch.inf], [1, 2, -torch.inf, torch.nan]])[None, None]
    check("roi_pool", level, torch.tensor([[0.0, 0, 0, 3, 1]]), (1, 2), device=device)


def test_roi_pool_on_a_map_of_more_cells_than_16_bits_number(kernels, device):
    level = torch.randn(1, 1, 200, 200, device=device, requires_grad=True)
    pooled = ops.roi_pool(level, torch.tensor([[0.0, 190, 190, 199, 199]], device=device), 1)
    argmax = pooled.grad_fn.saved_tensors[0]  # the interpreter would take minutes over the backward pass
    assert level.flatten()[argmax.item()] == pooled.item() == level[0, 0, 190:, 190:].max()
    assert argmax.item() > 0


class DivisionAsOnCUDA(TorchFunctionMode):
    """CUDA divides by a Python number, or by a scalar on the host, by multiplying with its reciprocal."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function.__name__ in ("div", "__truediv__") and torch.as_tensor(args[1]).dim() == 0:
            return args[0] * torch.as_tensor(args[1], dtype=args[0].dtype).reciprocal()
        return function(*args, **kwargs or {})


@each_op
def test_the_reference_rounds_alike_on_every_device(name):
    sides = torch.arange(1.0, 64)[:, None] * 16
    rois = torch.cat([torch.zeros(63, 3), sides, sides], 1)
    level = torch.randn(1, 1, 66, 66)
    with tridet.backend("reference"), DivisionAsOnCUDA():
        assert torch.tensor(21.0) / 7 > 3
        result = getattr(ops, name)(level, rois, 7, 1 / 16)
    assert_agree(result, getattr(torchvision.ops, name)(level, rois, 7, 1 / 16))


@each_op
def test_the_maps_are_not_kept_for_the_backward_pass(name, backend, device):
    level = torch.randn(1, 8, 32, 32, device=device, requires_grad=True)
    sizes = []
    with torch.autograd.graph.saved_tensors_hooks(lambda saved: sizes.append(saved.nbytes), lambda _: None):
        getattr(ops, name)(level, torch.tensor([[0.0, 1, 1, 4, 4]], device=device), 2)
        ops.multiscale_roi_align([level, level], torch.tensor([[[1.0, 1, 4, 4]]], device=device), 2, [1, 2])
    assert 0 < sum(sizes) < level.nbytes / 2


@pytest.mark.slow
@pytest.mark.parametrize("forced", ["torch", "reference"])
@each_op
def test_one_graph_without_kernels_even_for_bad_rois(name, forced):
    rois = torch.cat([mixed_rois(2), torch.tensor([[7, 1, 1, 6, 5], [0, -1e30, 0, 1e30, torch.nan]])])
    level = torch.randn(2, 3, 11, 14).bfloat16()
    torch.compiler.reset()
    with tridet.backend(forced):
        compiled = torch.compile(getattr(ops, name), fullgraph=True, backend="aot_eager")
        results = [with_gradient(op, level, rois, 2, 0.5) for op in (compiled, getattr(ops, name))]
    torch.testing.assert_close(*results, rtol=0, atol=0)


@each_op
def test_meta_tensors(name):
    with tridet.backend("torch"):
        result = getattr(ops, name)(torch.empty(1, 3, 8, 8, device="meta"), torch.empty(4, 5, device="meta"), 2)
    assert result.shape == (4, 3, 2, 2)


def test_maps_too_large_to_copy_give_the_same_results(monkeypatch):
    maps, boxes, _ = pyramid(torch.device("cpu"))
    maps = list(maps.values())

    def results():
        aligned = ops.multiscale_roi_align(maps, boxes, 2, (4, 8, 16, 32), canonical_scale=32)
        pooled = ops.roi_pool(maps[0], boxes, 2, 1 / 4)
        return [aligned, pooled, *torch.autograd.grad((aligned * pooled).sum(), maps)]

    with tridet.backend("torch"):
        expected = results()
        monkeypatch.setattr(cpu_rois, "HUGE", 0)
        torch.testing.assert_close(results(), expected)


@each_op
def test_lists_modules_and_nothing_to_pool(name, every_backend, device):
    level, boxes = torch.randn(3, 2, 6, 6), [torch.tensor(ODD[:2]), torch.zeros(0, 4), torch.tensor(ODD[2:4])]
    arguments = (2, 0.25, 2) if name == "roi_align" else (2, 0.25)
    ours, theirs = (
        getattr(home, "RoIAlign" if name == "roi_align" else "RoIPool")(*arguments) for home in (ops, torchvision.ops)
    )
    assert_agree(ours(level.to(device), [image_boxes.to(device) for image_boxes in boxes]), theirs(level, boxes))
    assert repr(ours) == repr(theirs)
    result, gradient = with_gradient(ours, level.to(device), torch.zeros(0, 5, device=device))
    assert result.shape == (0, 2, 2, 2)
    assert not gradient.any()


@each_op
@pytest.mark.parametrize("lengths", [(3, 3, 3), (3, 3), (0, 0, 0), (2, 1, 3)])
def test_a_list_of_boxes_is_copied(name, lengths, every_backend, device):
    level = torch.randn(3, 2, 6, 6)
    boxes = list(mixed_rois(1)[: sum(lengths), 1:].split(lengths))
    expected = with_gradient(getattr(torchvision.ops, name), level, boxes, 2, 0.25)

    def pool_then_overwrite(level):
        image_boxes = [part.to(device, copy=True) for part in boxes]
        pooled = getattr(ops, name)(level, image_boxes, 2, 0.25)
        image_boxes[0].zero_()
        return pooled

    for actual, wanted in zip(with_gradient(pool_then_overwrite, level.to(device)), expected):
        assert_agree(actual, wanted)


@each_op
@pytest.mark.parametrize("layout", ["contiguous", "channels_last", "expanded"])
def test_any_layout_of_the_gradient(name, layout, kernels, device):
    """More bins and channels than one program transposes."""
    level, rois = torch.randn(1, 70, 2, 2), torch.tensor([[0, 0.2, 0.3, 1.4, 1.1], [0, 0.1, 0.6, 0.9, 1.7]])
    upstream = torch.randn(2, 70, 9, 8, device=device)
    if layout == "channels_last":
        upstream = upstream.contiguous(memory_format=torch.channels_last)
    elif layout == "expanded":
        upstream = upstream[:, :1].expand_as(upstream)
    _, gradient = with_gradient(getattr(ops, name), level.to(device), rois.to(device), (9, 8), upstream=upstream)
    _, expected = with_gradient(getattr(torchvision.ops, name), level, rois, (9, 8), upstream=upstream)
    assert_agree(gradient, expected)


@each_op
def test_bad_rois_give_zeros_and_no_gradient(name, every_backend, device):
    good, level = [0, 1, 1, 6, 5], torch.randn(1, 2, 8, 8, device=device)
    bad = [
        [5000, 1, 1, 6, 5],
        [-1, 1, 1, 6, 5],
        [torch.nan, 1, 1, 6, 5],
        [0, torch.nan, 1, 6, 5],
        [0, 1, 1, torch.inf, 5],
    ]
    rois, upstream = torch.tensor([*bad, good], device=device), torch.ones(6, 2, 2, 2)
    upstream[:5] = torch.nan
    result, gradient = with_gradient(getattr(ops, name), level, rois, 2, upstream=upstream)
    alone = with_gradient(getattr(ops, name), level, rois[-1:], 2, upstream=upstream[-1:])
    assert not result[:5].any()
    torch.testing.assert_close((result[5:], gradient), alone)


@each_op
@pytest.mark.parametrize("reach", [1e6, 1e30, 3e38])
def test_a_huge_roi_finishes(name, reach, every_backend, device):
    rois = torch.tensor([[0, -reach, -reach, reach, reach]], device=device)
    result, gradient = with_gradient(getattr(ops, name), torch.ones(1, 1, 4, 4, device=device), rois, 3)
    assert ((result >= 0) & (result <= 1)).all()
    assert gradient.isfinite().all()


def test_a_roi_beyond_the_map_is_zero_in_deterministic_mode_too(every_backend, device, deterministic):
    rois = torch.tensor([[0.0, 10, 10, 14, 14]], device=device)
    result, gradient = with_gradient(ops.roi_align, torch.ones(1, 1, 4, 4, device=device), rois, 2)
    assert not result.any()
    assert not gradient.any()


@each_op
def test_a_value_that_is_not_finite_stays_in_its_own_roi(name, every_backend, device):
    level, upstream = torch.randn(1, 2, 8, 8, device=device), torch.ones(2, 2, 2, 2)
    level[0, 0, 0, 0], upstream[0] = torch.nan, torch.inf
    rois = torch.tensor([[0, 0, 0, 1.5, 1.5], [0, 4, 4, 12, 12]], device=device)
    result, gradient = with_gradient(getattr(ops, name), level, rois, 2, upstream=upstream)
    alone = with_gradient(getattr(ops, name), level.nan_to_num(), rois[1:], 2, upstream=upstream[1:])
    torch.testing.assert_close((result[1:], gradient[..., 3:, 3:]), (alone[0], alone[1][..., 3:, 3:]))
    assert gradient[0, 1, :3, :3].isinf().any()


@each_op
def test_offsets_past_2_to_the_31(name, backend, device):
    level = torch.empty(2, 1, 2**15, 2**15 + 8, dtype=torch.bfloat16, device=device)  # only a corner is touched
    level[1, :, -8:, -8:] = corner = torch.randn(1, 8, 8).bfloat16().to(device)
    rois = torch.tensor([[1, 2**15 + 1, 2**15 - 7, 2**15 + 5, 2**15 - 3.0]], device=device)
    expected = getattr(torchvision.ops, name)(corner[None].float().cpu(), torch.tensor([[0, 1, 1, 5, 5.0]]), 2)
    assert_agree(getattr(ops, name)(level, rois, 2), expected.bfloat16())


def pyramid(device, images=2, size=(64, 96), channels=3):
    s = Setting(device, images=images, image_size=size)
    return dict(zip("0123", s.maps(channels, (4, 8, 16, 32)))), list(s.random_boxes(images, 5)), [size] * images


def test_multiscale_equals_torchvision(every_backend, device):
    results = []
    for home, where in ((ops, device), (torchvision.ops, "cpu")):
        maps, boxes, shapes = pyramid(where)
        boxes[0][:2] = torch.tensor([[0, 0, 16, 16], [9, 2, 3, 8]])  # on a boundary between levels; of negative area
        pooled = home.MultiScaleRoIAlign(list(maps), (3, 2), 2, canonical_scale=32)(maps, boxes, shapes)
        results.append([pooled, *torch.autograd.grad(pooled.square().sum(), list(maps.values()))])
    for actual, expected in zip(*results):
        assert_agree(actual, expected)


def test_multiscale_takes_strides_and_aligned(every_backend, device):
    maps, boxes, shapes = pyramid(device)
    pooled = ops.MultiScaleRoIAlign(["1"], 2, 2, strides=[6], aligned=True)(maps, boxes, shapes)
    assert_agree(pooled, torchvision.ops.roi_align(maps["1"], boxes, 2, 1 / 6, 2, aligned=True))


def test_multiscale_keeps_no_scales_from_an_earlier_call(device):
    pool = ops.MultiScaleRoIAlign(list("0123"), 2, 2)
    maps, boxes, _ = pyramid(device, 1, (64, 800))
    assert ops.infer_strides(list(maps.values()), [(40, 800)]) == [4, 8, 16, 32]
    pool(maps, boxes, [(40, 800)])
    inputs = pyramid(device, 1, (800, 800))
    assert_agree(pool(*inputs), torchvision.ops.MultiScaleRoIAlign(list("0123"), 2, 2)(*inputs))


def test_misspelt_map_names(device):
    pool, inputs = ops.MultiScaleRoIAlign(["0", "l"], 2, 2), pyramid(device)
    with pytest.warns(UserWarning, match="'l'"):
        pool(*inputs)
    with warnings.catch_warnings(action="error"):
        pool(*inputs)
    with pytest.raises(ValueError, match="none of featmap_names"):
        ops.MultiScaleRoIAlign(["l"], 2, 2)(*inputs)


@pytest.mark.usefixtures("kernels")
@pytest.mark.parametrize("images", [2, 4])
def test_multiscale_cost(images, device):
    (maps, boxes, shapes), pool = pyramid(device, images, (32, 64)), ops.MultiScaleRoIAlign(list("0123"), 2, 2)
    cost = count(lambda: torch.autograd.grad(pool(maps, boxes, shapes).sum(), list(maps.values())))
    assert (cost.launches <= 16, cost.syncs) == (True, 0), cost


@each_op
def test_bad_arguments(name):
    level, rois = torch.zeros(1, 2, 4, 4), torch.zeros(3, 5)
    for arguments, message in [
        ((level[0], rois, 2), r"input must be \[B, C, H, W\]"),
        ((level, rois[:, :4], 2), r"boxes must be \[K, 5\]"),
        ((level, [rois], 2), r"boxes\[0\] must be \[N, 4\]"),
        ((level, [rois[:, 1:]] * 2, 2), "the batch has 1 images"),
        ((level, rois, 0), "output_size"),
        ((level, rois, 2, -1.0), "spatial_scale"),
        ((level.long(), rois, 2), "input must be float32"),
    ]:
        with pytest.raises((ValueError, TypeError), match=message):
            getattr(ops, name)(*arguments)


def test_multiscale_uses_scales_that_were_set_by_hand(device):
    pools, inputs = [home.MultiScaleRoIAlign(["1"], 2, 2) for home in (ops, torchvision.ops)], pyramid(device)
    for pool in pools:
        pool.scales, pool.map_levels = [1 / 14], torchvision.ops.poolers.LevelMapper(3, 3)
    assert_agree(*(pool(*inputs) for pool in pools))


@each_op
@pytest.mark.parametrize("boxes", [torch.zeros(3, 4), [torch.zeros(3, 5)], torch.zeros(5)])
@pytest.mark.parametrize("caught", [RuntimeError, AssertionError, ValueError])
def test_bad_shapes_raise_what_torchvision_users_catch(name, boxes, caught):
    with pytest.raises(caught, match="must be"):
        getattr(ops, name)(torch.zeros(1, 2, 4, 4), boxes, 2)


def modules_and_inputs(device):
    maps, boxes, shapes = pyramid(device, size=(32, 32))
    yield ops.RoIAlign(2, 0.25, 2), (maps["0"], boxes)
    yield ops.RoIPool(2, 0.25), (maps["0"], boxes)
    yield ops.MultiScaleRoIAlign(["0", "1"], 2, 2, canonical_scale=16), (maps, boxes, shapes)


class Holder(torch.nn.Module):
    def __init__(self, pool):
        super().__init__()
        self.pool = pool

    def forward(self, inputs):
        return self.pool(inputs[0], inputs[1], *[inputs[2]] if isinstance(self.pool, ops.MultiScaleRoIAlign) else [])


def test_fx_traces_the_modules(device):
    for module, inputs in modules_and_inputs(device):
        assert torch.equal(torch.fx.symbolic_trace(module)(*inputs), module(*inputs))
        assert torch.equal(torch.fx.symbolic_trace(Holder(module))(inputs), module(*inputs))
        assert get_graph_node_names(Holder(module))[0][-1] == "pool"  # a leaf, as torchvision's are


def test_quantized_maps_go_to_torchvision():
    with warnings.catch_warnings(action="ignore"):  # PyTorch has deprecated them
        level = torch.quantize_per_tensor(torch.rand(1, 2, 8, 8) * 50, 0.5, 3, torch.quint8)
        rois = torch.quantize_per_tensor(torch.tensor([[0.0, 1, 1, 6, 5]]), 1, 0, torch.quint8)
        assert torch.equal(ops.RoIAlign(2, 1.0, 2)(level, rois), torchvision.ops.roi_align(level, rois, 2, 1.0, 2))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("example_rois", [0, 2])
def test_a_jit_trace_is_right_or_refused(example_rois, backend, device):
    level = torch.randn(2, 3, 11, 14, device=device)
    rois = mixed_rois(2).to(device)
    for module in (ops.RoIAlign(2, 0.5, 2), ops.RoIPool(2, 0.5)):
        traced = torch.jit.trace(module, (level[:, :, :4], rois[:example_rois]))
        assert_agree(traced(level, rois), module(level, rois))
    padded = rois[:, 1:].expand(2, -1, -1)[:, :example_rois]
    with pytest.raises(RuntimeError, match="cannot follow"):
        torch.jit.trace(lambda x, boxes: ops.multiscale_roi_align([x], boxes, 2, [2]), (level, padded))
    with pytest.raises(RuntimeError, match="cannot follow"):
        torch.jit.trace(lambda x, boxes: ops.padded_roi_pool(x, boxes, 2, 0.5), (level, padded))
