import pytest
import torch

from tests.support.datasets import coco_of, write
from tridet.data import EvalLoader, TrainLoader, load_dataset, make_shapes
from tridet.data.sampling import TrainSchedule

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
    schedule = TrainSchedule(split.sizes, split.object_counts(), 4, [640, 720, 800], 1333, True, 0)
    plans = list(schedule.plans(0, 200, slice(None)))
    assert len({(plan.shape, plan.box_rows) for plan in plans}) <= 8
    assert all(height <= plan.shape[0] and width <= plan.shape[1] for plan in plans for height, width in plan.sizes)


def test_held_out_images_follow_the_seed(dataset):
    first, again, other = (dataset.train_val(seed, 0.25) for seed in (0, 0, 1))
    assert first.held_out == again.held_out != other.held_out
    assert (len(first.train), len(first.val)) == (16, 6)
    assert not {first.train.image_id(index) for index in range(16)} & set(first.held_out)
