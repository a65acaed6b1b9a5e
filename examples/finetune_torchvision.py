"""A plain torchvision fine-tuning script. The line that calls tridet is the only one added.

python examples/finetune_torchvision.py --images coco/train2017 --labels coco/annotations/instances_train2017.json
"""

import argparse

import torch
from torchvision import datasets, models
from torchvision.models.detection.faster_rcnn import FastRCNNPredictor
from torchvision.transforms import v2

import tridet

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--images", required=True)
parser.add_argument("--labels", required=True, help="COCO JSON")
parser.add_argument("--epochs", type=int, default=1)
parser.add_argument("--size", type=int, default=800, help="the images' short side")
parser.add_argument("--scratch", action="store_true", help="do not download COCO weights")
parser.add_argument("--out", default="faster_rcnn.pt")
arguments = parser.parse_args()
device = torch.device("cuda" if torch.cuda.is_available() else "cpu")

transforms = v2.Compose(
    [v2.ToImage(), v2.RandomHorizontalFlip(), v2.SanitizeBoundingBoxes(), v2.ToDtype(torch.float32, scale=True)]
)
coco = datasets.CocoDetection(arguments.images, arguments.labels, transforms=transforms)
labelled = [index for index, image in enumerate(coco.ids) if coco.coco.imgToAnns[image]]
dataset = torch.utils.data.Subset(datasets.wrap_dataset_for_transforms_v2(coco, ("boxes", "labels")), labelled)
loader = torch.utils.data.DataLoader(dataset, 2, shuffle=True, collate_fn=lambda samples: tuple(zip(*samples)))

weights = None if arguments.scratch else "DEFAULT"
model = models.detection.fasterrcnn_resnet50_fpn(weights=weights, weights_backbone=None, min_size=arguments.size)
model.roi_heads.box_predictor = FastRCNNPredictor(1024, max(coco.coco.cats) + 1)
model = tridet.accelerate(model)
model.to(device).train()
optimizer = torch.optim.SGD([p for p in model.parameters() if p.requires_grad], 0.005, momentum=0.9, weight_decay=5e-4)

for epoch in range(arguments.epochs):
    for images, targets in loader:
        images = [image.to(device) for image in images]
        targets = [{key: value.to(device) for key, value in target.items()} for target in targets]
        with torch.autocast(device.type, torch.bfloat16, enabled=device.type == "cuda"):
            loss = sum(model(images, targets).values())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    print(f"epoch {epoch + 1}: loss {loss.item():.3f}")
torch.save(model.state_dict(), arguments.out)
