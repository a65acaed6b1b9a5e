"""What the tests against Ultralytics share. They are all slow, since importing it takes seconds."""

import zipfile

import pytest
import torch
from PIL import Image, ImageDraw

from bench.harness import yolo
from bench.harness.inputs import setting
from tridet.diagnostics.agreement import assert_agree

ULTRALYTICS = [pytest.mark.slow, pytest.mark.skipif(not yolo.HAS_ULTRALYTICS, reason="needs Ultralytics")]
HEADS = {"detect": "Detect, [nc]", "segment": "Segment, [nc, 32, 16]", "pose": "Pose, [nc, [2, 3]]"}
SMALL_RUN = {
    "name": "run", "imgsz": 96, "device": "cpu", "workers": 0, "amp": False, "plots": False, "val": False,
    "optimizer": "SGD", "warmup_epochs": 0, "lr0": 1e-3,
}  # fmt: skip


def needs_ultralytics(test):
    return ULTRALYTICS[0](ULTRALYTICS[1](test))


def results(criterion, seed=0, boxes=4, dtype=torch.float32, mask_stride=4):
    """The losses, logged losses and gradients on a random batch. Every other box is small, and one image is empty."""
    head = getattr(criterion, "one2many", criterion)
    s = setting(head.device, images=3, size=((64, 96), (96, 64))[seed % 2], dtype=dtype, boxes=boxes)
    s.generator.manual_seed(seed)
    preds, inputs = yolo.predictions(s, criterion)
    batch = yolo.labelled_batch(s, head.nc, head, mask_stride)
    batch["bboxes"][::2, 2:] *= 0.3
    kept = batch["batch_idx"] != seed % 3
    batch = {name: value if name == "masks" and head.overlap else value[kept] for name, value in batch.items()}
    losses, logged = criterion(preds, batch)
    gradients = torch.autograd.grad(losses.sum(), inputs, allow_unused=True, materialize_grads=True)
    logged = logged if isinstance(logged, dict) else {"logged": logged}
    return {"losses": losses, **logged, **{f"gradient {index}": own for index, own in enumerate(gradients)}}


def assert_same(found, expected):
    assert list(found) == list(expected)
    for name in expected:
        assert found[name].requires_grad == expected[name].requires_grad
        assert_agree(found[name], expected[name], 2e-4, name=name)


def assert_no_trace(checkpoint):
    with zipfile.ZipFile(checkpoint) as archive:
        assert not any(b"tridet" in archive.read(member) for member in archive.namelist())


def write_model(root, head, **settings):
    """A network of five blocks and this head, in Ultralytics' format."""
    lines = [f"{name}: {value}" for name, value in {"nc": 2, "kpt_shape": [2, 3], **settings}.items()]
    lines += ["backbone:", *["  - [-1, 1, Conv, [16, 3, 2]]"] * 5, "head:", f"  - [[2, 3, 4], 1, {head}]"]
    (root / "tiny.yaml").write_text("\n".join(lines))
    return root / "tiny.yaml"


def write_data(root, task="detect"):
    """Eight images of one to three rectangles, in Ultralytics' format. A mask is half of its rectangle."""
    generator = torch.Generator().manual_seed(0)
    for folder in ("images", "labels"):
        (root / folder).mkdir()
    for index in range(8):
        image = Image.fromarray(torch.randint(99, (96, 96, 3), dtype=torch.uint8, generator=generator).numpy())
        lines = []
        for label in [0, 1, 0][: 1 + index % 3]:
            x, y, width, height = (0.3 + 0.3 * torch.rand(4, generator=generator)).tolist()
            left, top, right, bottom = x - width / 2, y - height / 2, x + width / 2, y + height / 2
            ImageDraw.Draw(image).rectangle([96 * left, 96 * top, 96 * right, 96 * bottom], fill=("red", "blue")[label])
            values = {
                "detect": [x, y, width, height],
                "segment": [left, top, right, top, right, bottom],
                "pose": [x, y, width, height, left, top, 2, x, y, index % 2],
            }
            lines.append(" ".join(map(str, [label, *values[task]])))
        image.save(root / "images" / f"{index}.png")
        (root / "labels" / f"{index}.txt").write_text("\n".join(lines))
    settings = f"path: {root}\ntrain: images\nval: images\nnames: [red, blue]\nkpt_shape: [2, 3]\nflip_idx: [0, 1]\n"
    (root / "data.yaml").write_text(settings)
    return root / "data.yaml"
