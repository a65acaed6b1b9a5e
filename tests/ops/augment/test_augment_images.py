import pytest
import torch
from PIL import Image
from torchvision.transforms.v2 import functional as TF

from tridet.diagnostics.agreement import assert_agree
from tridet.ops.augment.augment_images import augment_images

GREY = 114
SIZE = (16, 32)
UNCHANGED = torch.eye(3, 4)


def augmented(pixels, patches, device, colours=UNCHANGED, image_size=SIZE, **options):
    """One image [3, *SIZE] of these patches."""
    table = torch.tensor([patches])
    tensors = pixels.reshape(-1, 3), table, colours.expand(1, len(patches), 3, 4), torch.tensor([image_size])
    return augment_images(*(tensor.to(device) for tensor in tensors), SIZE, **options)[0].cpu()


def noise(height, width):
    return torch.randint(256, (height, width, 3), dtype=torch.uint8)


@pytest.mark.parametrize("window", [(16, 32), (23, 41), (5, 9), (1, 1), (50, 20)])
def test_a_patch_is_torchvisions_resized_crop(every_backend, device, window):
    pixels = noise(60, 50)
    expected = TF.resized_crop(pixels.permute(2, 0, 1).double() / 255, 3, 7, *window, SIZE, antialias=True).flip(2)
    found = augmented(pixels, [[3 * 50 + 7, 50, *window, 0, 0, *SIZE, 1]], device, dtype=torch.float32)
    torch.testing.assert_close(found.double(), expected, rtol=0, atol=1.1 / 255 if every_backend == "torch" else 1e-6)


def test_bytes_are_those_of_pillows_steps(every_backend, device):
    pixels = noise(21, 30)
    colours = torch.tensor([[1.4, 0.2, -0.1, -30], [0.1, 0.7, 0.1, 20], [-0.3, 0.1, 1.2, 5]])
    patches = [[0, 30, 21, 30, -4, 3, 15, 20, 1], [0, 30, 21, 30, 6, 18, 40, 13, 0]]
    recoloured = Image.fromarray(pixels.numpy()).convert("RGB", tuple(colours.flatten().tolist()))
    image = Image.new("RGB", (29, 14), (GREY,) * 3)
    for *_, top, left, height, width, flip in patches:
        patch = recoloured.resize((width, height), Image.Resampling.BILINEAR)
        image.paste(patch.transpose(Image.Transpose.FLIP_LEFT_RIGHT) if flip else patch, (left, top))
    expected = TF.pil_to_tensor(image.crop((0, 0, *SIZE[::-1])))
    difference = augmented(pixels, patches, device, colours, image_size=(14, 29)).float() - expected
    assert difference.abs().max() <= 1
    assert difference.mean().abs() < 0.05


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_normalising_is_torchvisions_and_leaves_the_padding_zero(every_backend, device, dtype):
    pixels = noise(10, 20)
    statistics = {"mean": [0.4, 0.5, 0.6], "std": [0.2, 0.25, 0.3]}
    found = augmented(
        pixels, [[0, 20, 10, 20, 0, 0, 10, 20, 0]], device, image_size=(10, 20), dtype=dtype, **statistics
    )
    expected = TF.pad(TF.normalize(pixels.permute(2, 0, 1) / 255, **statistics), [0, 0, 12, 6])
    assert found.dtype == dtype
    assert_agree(found, expected.to(dtype))


def test_a_patch_that_is_empty_or_outside_the_pixels_is_left_out(every_backend, device):
    pixels = noise(4, 4)
    good = [0, 4, 4, 4, 0, 0, 4, 4, 0]
    faults = [(0, -1), (0, 1), (0, 2**63 - 1), (1, 5), (1, -4), (2, 5), (2, 0), (3, 5), (4, 2**32), (6, 0), (7, -3)]
    bad = [[*good[:field], value, *good[field + 1 : -1], 1] for field, value in faults]
    expected = torch.full((3, *SIZE), GREY, dtype=torch.uint8)
    expected[:, :4, :4] = pixels.permute(2, 0, 1)
    assert torch.equal(augmented(pixels, [good, *bad], device), expected)


def test_a_window_may_lie_past_2_to_the_31_bytes(backend, device):
    stride = 2**24
    pixels = torch.empty(91 * stride, 3, dtype=torch.uint8, device=device)  # which is mostly never touched
    window = pixels.view(91, stride, 3)[89:, 5:7]
    window[:] = noise(2, 2)
    found = augmented(pixels, [[89 * stride + 5, stride, 2, 2, 0, 0, 2, 2, 0]], device)
    assert torch.equal(found[:, :2, :2], window.permute(2, 0, 1).cpu())


def test_samples_are_exact_far_into_a_long_window(kernels, device):
    """Their positions there fit neither 32 bits nor a float's precision."""
    pixels = noise(1, 300_007)
    patches = [[0, 300_007, 1, 300_007, 0, -200_000, 16, 200_040, 0]]
    expected = TF.resize(pixels.permute(2, 0, 1).double() / 255, [1, 200_040])[..., 200_000:200_032].expand(3, *SIZE)
    assert_agree(augmented(pixels, patches, device, dtype=torch.float32), expected.float())


@pytest.mark.slow
def test_it_compiles_as_one_graph(backend, device):
    table = torch.tensor([[[0, 12, 9, 12, 1, 2, 14, 20, 1]]])
    tensors = noise(9, 12).view(-1, 3), table, UNCHANGED[None, None], torch.tensor([SIZE])
    arguments = *(tensor.to(device) for tensor in tensors), SIZE
    compiled = torch.compile(augment_images, fullgraph=True, backend="aot_eager")
    assert torch.equal(compiled(*arguments), augment_images(*arguments))


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"pixels": torch.zeros(4, 3)}, TypeError, "must be uint8, int64"),
        ({"patches": torch.zeros(1, 1, 8, dtype=torch.int64)}, ValueError, r"patches must be \[B, P, 9\]"),
        ({"colours": torch.zeros(1, 2, 3, 4)}, ValueError, "colours must be"),
        ({"size": (0, 4)}, ValueError, "size must be"),
        ({"mean": (0, 0, 0)}, ValueError, "need a float dtype"),
        ({"dtype": torch.float32, "std": (1, 0, 1)}, ValueError, "std must be positive"),
        ({"dtype": torch.int32}, TypeError, "dtype must be"),
    ],
)
def test_bad_arguments_are_named(change, error, message):
    arguments = {
        "pixels": torch.zeros(4, 3, dtype=torch.uint8),
        "patches": torch.zeros(1, 1, 9, dtype=torch.int64),
        "colours": torch.zeros(1, 1, 3, 4),
        "image_sizes": torch.ones(1, 2, dtype=torch.int64),
        "size": SIZE,
    }
    with pytest.raises(error, match=message):
        augment_images(**arguments | change)
