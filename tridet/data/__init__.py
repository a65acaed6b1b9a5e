"""Reading labelled data sets, and loading their images as padded batches."""

from tridet.data.checking import check_images
from tridet.data.dataset import Dataset, TrainVal
from tridet.data.drawing import draw_detections
from tridet.data.errors import DataError, printable
from tridet.data.held_out import find_held_out
from tridet.data.images import read_image
from tridet.data.loading.batches import LoadedBatch
from tridet.data.loading.loaders import EvalLoader, TrainLoader
from tridet.data.loading.pixel_range import measure_pixel_range
from tridet.data.photos import FoundImages, find_images, image_files, with_ids_of
from tridet.data.reading import load_dataset
from tridet.data.shapes import make_shapes
from tridet.data.split import Split

__all__ = [
    "DataError",
    "Dataset",
    "EvalLoader",
    "FoundImages",
    "LoadedBatch",
    "Split",
    "TrainLoader",
    "TrainVal",
    "check_images",
    "draw_detections",
    "find_held_out",
    "find_images",
    "image_files",
    "load_dataset",
    "make_shapes",
    "measure_pixel_range",
    "printable",
    "read_image",
    "with_ids_of",
]
