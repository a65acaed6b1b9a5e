"""Drawing a batch from decoded images."""

from __future__ import annotations

import torch

from tridet.diagnostics.workloads.declaration import Call, Setting, workload
from tridet.ops.augment.augment_images import augment_images as augment


@workload(layouts=(True,))
def augment_images(setting: Setting) -> Call:
    height, width = (side if setting.large else side // 2 for side in setting.image_size)
    rows, columns = 3 * height // 2, 3 * width // 2
    pixels = torch.randint(256, (rows * columns, 3), generator=setting.generator, dtype=torch.uint8)
    half_height, half_width = height // 2, width // 2
    shrunk = [0, columns, rows, columns, -3, 2, height + 1, half_width, 1]
    enlarged = [columns + 2, columns, height // 3, width // 3, 5, half_width, height, half_width + 3, 0]
    # At its own size, and with colours in eighths, a patch is exact, so that rounding to bytes moves no pixel.
    copied = [columns + 1, columns, half_height, width, 1, -2, half_height, width, 1]
    resizing, copying = (
        torch.tensor([image] * setting.images, device=setting.device) for image in ([shrunk, enlarged], [copied] * 2)
    )
    eighths = torch.randint(-2, 3, (setting.images, 2, 3, 4), generator=setting.generator) / 8
    colours = (torch.eye(3, 4) + eighths * torch.tensor([1, 1, 1, 64])).to(setting.device)
    pixels = pixels.to(setting.device)
    sizes = torch.tensor([[height - 3, width - 5]] * setting.images, device=setting.device)
    normalisation = {"mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225)}
    return lambda: [
        augment(pixels, resizing, colours, sizes, (height, width), setting.dtype, **normalisation),
        augment(pixels, copying, colours, sizes, (height, width)),
    ]
