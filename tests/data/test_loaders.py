import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image

from tests.support.datasets import coco_of, write
from tridet import models
from tridet.core.structures import Detections
from tridet.data import DataError, EvalLoader, TrainLoader, image_files, load_dataset, make_shapes
from tridet.data.loading.epochs import WholeImages
from tridet.data.loading.jitter import Jitter
from tridet.data.loading.sampling import few_padded
from tridet.data.loading.schedule import TrainSchedule
from tridet.evaluation import Results

SIZES = {"min_size": 48, "max_size": 64}


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    return load_dataset(make_shapes(tmp_path_factory.mktemp("shapes"), train=22, val=0))


def test_a_batch_depends_on_its_number_alone(dataset):
    def batches(start, **options):
        loader = TrainLoader(dataset.split(), batch_size=4, min_size=(32, 40, 48), max_size=64, **options)
        return list(loader.batches(start, 14))

    torch.testing.assert_close(batches(5, workers=2), batches(0)[5:], rtol=0, atol=0)


def test_an_epoch_shows_every_image_and_ranks_share_one_batch(dataset):
    def indices(**options):
        loader = TrainLoader(dataset.split(), **SIZES, **options)
        return torch.stack([loaded.indices for loaded in loader.batches(0, loader.steps_per_epoch)])

    joint = indices(batch_size=4)
    assert joint.unique().tolist() == list(range(22))
    assert torch.equal(torch.cat([indices(batch_size=2, rank=rank, world_size=2) for rank in range(2)], 1), joint)


def test_evaluation_counts_each_image_once(dataset):
    loaders = [EvalLoader(dataset.split(), batch_size=4, rank=rank, world_size=3, **SIZES) for rank in range(3)]
    assert sorted(index for loader in loaders for loaded in loader for index in loaded.indices.tolist()) == list(
        range(22)
    )


def test_batches_fall_into_a_few_shapes(tmp_path):
    sizes = [tuple(size) for size in torch.randint(200, 700, (400, 2)).tolist()]
    split = load_dataset(write(tmp_path, {"labels.json": coco_of([[[1, 1, 9, 9]]] * 400, sizes)})).split()
    schedule = TrainSchedule(split, WholeImages(split.sizes, 4, [640, 720, 800], 1333), 0, True, Jitter(), mosaic=0.5)
    plans = list(schedule.plans(0, 200, slice(None)))
    assert len({(plan.shape, plan.targets[0].shape) for plan in plans}) <= 8
    assert all((plan.frames <= plan.shape).all() for plan in plans)


def test_held_out_images_follow_the_seed(dataset):
    first, again, other = (dataset.train_val(seed, 0.25) for seed in (0, 0, 1))
    assert first.held_out == again.held_out != other.held_out
    assert (len(first.train), len(first.val)) == (16, 6)
    assert not {first.train.image_id(index) for index in range(16)} & {first.val.image_id(index) for index in range(6)}


def test_a_compiled_model_sees_few_shapes_and_the_same_pixels(tmp_path):
    sizes = [(height, 64) for height in range(16, 130, 9)] + [(64, width) for width in range(20, 130, 9)]
    for number, size in enumerate(sizes):
        Image.fromarray(torch.randint(255, (*size, 3), dtype=torch.uint8).numpy()).save(tmp_path / f"{number}.png")

    def run(**options):
        loader = EvalLoader(image_files(tmp_path), batch_size=4, min_size=160, max_size=352, **options)
        shapes, pixels, results = set(), {}, []
        for loaded in loader:
            images, image_sizes, _ = loaded.batch
            shapes.add(images.shape)
            for index, image, (height, width) in zip(loaded.indices.tolist(), images, image_sizes.tolist()):
                pixels[index] = image[:, :height, :width]
                assert image.sum() == pixels[index].sum()
            whole = F.pad(image_sizes.flip(1), (2, 0))[:, None].float()
            ones = torch.ones(len(images), dtype=torch.int64)
            results.append(Results.from_batch(Detections(whole, whole[..., 0], ones[:, None], ones), loaded))
        return shapes, pixels, Results.concat(results)

    exact_shapes, exact_pixels, exact_results = run()
    shapes, pixels, results = run(few_shapes=True, workers=2)
    assert len(shapes) <= 5 < len(exact_shapes)
    torch.testing.assert_close(pixels, exact_pixels, rtol=0, atol=0)
    assert results.images.tolist() == list(range(len(sizes)))
    assert results.boxes.tolist() == exact_results.boxes.tolist()


def test_images_of_few_sizes_get_no_more_padding_for_a_compiled_model():
    sizes = np.array([[800, 1067], [800, 1200], [800, 1333]])
    assert few_padded(sizes, 800, 1333).tolist() == [[800, 1088], [800, 1216], [800, 1344]]


def test_an_image_that_breaks_later_stops_the_loader_with_its_name(tmp_path):
    loader = EvalLoader(image_files(write(tmp_path, {"a.jpg": None, "b.jpg": None})), batch_size=1, workers=2, **SIZES)
    write(tmp_path, {"b.jpg": b"broken"})
    with pytest.raises(DataError, match=r"b\.jpg is not an image"):
        list(loader)


@pytest.mark.parametrize("name", ["fcos_tiny", "faster_rcnn_tiny"])
def test_a_crowd_reaches_a_models_losses_and_leaves_them_finite(tmp_path, name):
    def losses(*boxes):
        content = coco_of([[[2, 2, 14, 30], *boxes]])
        split = load_dataset(write(tmp_path, {"labels.json": content, "1.jpg": None})).split()
        (loaded,) = TrainLoader(split, batch_size=1, flip=False, **SIZES).batches(0, 1)
        torch.manual_seed(0)
        with torch.no_grad():
            return model(loaded.batch)

    model = models.build(name, 2)
    plain, crowded = losses(), losses({"bbox": [40, 0, 40, 40], "iscrowd": 1})
    assert all(loss.isfinite() for loss in crowded.values())
    assert any(crowded[key] != plain[key] for key in plain)
