"""Fine-tune DETR with transformers' Trainer. The line that calls `tridet.accelerate` is the only one that speeds it up.

python examples/finetune_detr.py --data FOLDER    # with COCO, Pascal VOC or YOLO labels

It needs `pip install transformers accelerate scipy`.
"""

import argparse

import torch
import transformers
from torchvision.ops import box_convert
from torchvision.transforms.v2 import functional

import tridet
from tridet.data import load_dataset, read_image

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("--data", required=True)
parser.add_argument("--model", default="facebook/detr-resnet-50")
parser.add_argument("--size", type=int, default=640, help="every image is resized to a square of this side")
parser.add_argument("--batch-size", type=int, default=8)
parser.add_argument("--steps", type=int, default=1000)
parser.add_argument("--stock", action="store_true", help="leave out the line, to compare")
parser.add_argument("--out", default="detr")
arguments = parser.parse_args()

split = load_dataset(arguments.data).train_val().train


def collate(indices):
    images, labels = [], []
    for index in indices:
        image = read_image(split.file(index))
        boxes, classes = map(torch.from_numpy, split.objects(index))
        fractions = boxes / torch.tensor([image.shape[2], image.shape[1]] * 2)
        images.append(functional.resize(image, [arguments.size] * 2) / 255)
        labels.append({"boxes": box_convert(fractions, "xyxy", "cxcywh"), "class_labels": classes})
    pixels = functional.normalize(torch.stack(images), mean=[0.485, 0.456, 0.406], std=[0.229, 0.224, 0.225])
    return {"pixel_values": pixels, "labels": labels}


transformers.set_seed(0)
model = transformers.AutoModelForObjectDetection.from_pretrained(
    arguments.model, id2label=dict(enumerate(split.classes)), auxiliary_loss=True, ignore_mismatched_sizes=True
)
if not arguments.stock:
    model = tridet.accelerate(model)

settings = transformers.TrainingArguments(
    arguments.out,
    max_steps=arguments.steps,
    per_device_train_batch_size=arguments.batch_size,
    learning_rate=2e-5,
    max_grad_norm=0.1,
    bf16=torch.cuda.is_available() and torch.cuda.is_bf16_supported(including_emulation=False),
    logging_steps=max(1, arguments.steps // 100),
    save_strategy="no",
    remove_unused_columns=False,
)
trainer = transformers.Trainer(model, settings, collate, list(range(len(split))))
trainer.train()
trainer.save_model()
