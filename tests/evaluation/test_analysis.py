import pytest

from tests.support.datasets import coco_of, write
from tridet import ops
from tridet.data import load_dataset
from tridet.evaluation import AnchorAssigner, FCOSAssigner, analyze


@pytest.fixture
def dataset(tmp_path):
    """At stride 16 the first box holds four locations, the second one of those, and the third none."""
    boxes = [[0, 0, 32, 32], {"bbox": [4, 4, 8, 8], "category_id": 2}, [42, 42, 4, 4]]
    return load_dataset(write(tmp_path, {"labels.json": coco_of([boxes, []], (64, 64))}))


def test_the_papers_two_statistics(dataset):
    found = analyze(dataset, min_size=64, max_size=64, assigner=FCOSAssigner([16], ops.FCOSConfig.paper()))
    assert (found.images, found.boxes, found.empty_images, found.positives) == (2, 3, 1, 4)
    assert (found.best_possible_recall, found.ambiguous, found.ambiguous_different_classes) == pytest.approx(
        (2 / 3, 0.25, 0.25)
    )
    assert [missed.box for missed in found.missed_objects] == [[42, 42, 46, 46]]


def test_anchors_have_no_ambiguity(dataset):
    found = analyze(dataset, min_size=64, max_size=64, assigner=AnchorAssigner())
    assert found.ambiguous is None
    assert found.positives == sum(found.positives_per_stride.values()) > 0
