"""Reading labelled data sets, and loading their images as padded batches."""

from tridet.data.batches import LoadedBatch
from tridet.data.dataset import Dataset, TrainVal
from tridet.data.drawing import draw_detections
from tridet.data.errors import DataError, printable
from tridet.data.images import read_image
from tridet.data.loaders import EvalLoader, TrainLoader, check_images
from tridet.data.reading import image_files, load_dataset
from tridet.data.shapes import make_shapes
from tridet.data.split import Split

__all__ = [
    "DataError",
    "Dataset",
    "EvalLoader",
    "LoadedBatch",
    "Split",
    "TrainLoader",
    "TrainVal",
    "check_images",
    "draw_detections",
    "image_files",
    "load_dataset",
    "make_shapes",
    "printable",
    "read_image",
]
