import json
import multiprocessing
import sys
import tracemalloc

import numpy as np
import pytest

from tests.support.datasets import coco, coco_of, voc, write
from tridet.data import DataError, load_dataset
from tridet.evaluation import Results, evaluate, proposal_recall, read_results, write_results

pytest.importorskip("pycocotools")


@pytest.fixture(params=["pycocotools", "hotcoco"])
def engine(request):
    return pytest.importorskip(request.param).__name__


def split_of(tmp_path, content):
    return load_dataset(write(tmp_path, {"labels.json": content}) / "labels.json").split()


def perfect(split):
    return Results(split.box_images(), split.labelled, np.linspace(0.9, 0.5, len(split.labels)), split.labels)


def test_the_twelve_figures_are_pycocotools_own(tmp_path, engine):
    from pycocotools.coco import COCO
    from pycocotools.cocoeval import COCOeval

    random = np.random.default_rng(0)
    boxes = random.uniform(4, 150, (20, 6, 4))
    fields = [
        [{"bbox": b, "area": b[2] * b[3], "iscrowd": int(n == 0), "category_id": 1 + n % 2} for n, b in enumerate(own)]
        for own in boxes.tolist()
    ]
    content = coco_of(fields, (300, 300)) | {"info": {}}
    found = [
        {"image_id": a["image_id"], "category_id": a["category_id"], "score": random.random()}
        | {"bbox": (a["bbox"] * random.uniform(0.85, 1.15, 4)).tolist()}
        for a in content["annotations"] * 2
    ]
    split = split_of(tmp_path, content)
    write(tmp_path, {"found.json": found})
    truth = COCO(tmp_path / "labels.json")
    stock = COCOeval(truth, truth.loadRes(found), "bbox")
    stock.evaluate(), stock.accumulate(), stock.summarize()
    scores = evaluate(split, read_results(tmp_path / "found.json", split), engine=engine)
    assert list(scores.figures.values()) == pytest.approx(stock.stats.tolist(), abs=1e-9)


def test_ids_from_zero_score_perfectly(tmp_path, engine):
    split = split_of(tmp_path, coco(first_id=0, first_category=0))
    assert evaluate(split, perfect(split), engine=engine).per_class == {"cat": 1, "dog": 1}


def test_nothing_detected(tmp_path, engine):
    split = split_of(tmp_path, coco())
    assert (
        evaluate(split, read_results(write(tmp_path, {"r.json": []}) / "r.json", split), engine=engine).figures["AP"]
        == 0
    )


@pytest.mark.parametrize("limit", [None, 300])
def test_many_objects(tmp_path, engine, limit):
    split = split_of(tmp_path, coco_of([[[10 * index, 0, 8, 8] for index in range(150)]], (10, 1500)))
    assert evaluate(split, perfect(split), limit, engine=engine).ap == 1


def test_results_are_written_in_the_datas_own_ids(tmp_path):
    split, path = split_of(tmp_path, coco(first_id=7, first_category=40)), tmp_path / "results.json"
    write_results(path, split, perfect(split))
    assert [(row["image_id"], row["category_id"]) for row in json.loads(path.read_bytes())] == [
        (7, 40),
        (7, 41),
        (8, 41),
        (9, 40),
    ]
    assert evaluate(split, read_results(path, split)).ap == 1
    write(tmp_path, {path.name: [{"image_id": 1, "category_id": 40, "bbox": [1, 1, 2, 2], "score": 1}]})
    with pytest.raises(DataError, match="another split"):
        read_results(path, split)


def test_a_proposal_finds_one_object(tmp_path):
    split = split_of(tmp_path, coco_of([[[0, 0, 10, 10], [0, 0, 10, 9]]]))
    assert proposal_recall(split, perfect(split), [1, 2]) == {
        "recall50@1": 0.5,
        "AR@1": 0.5,
        "recall50@2": 1,
        "AR@2": 1,
    }


def test_a_difficult_box_is_neither_missed_nor_a_false_alarm(tmp_path, engine):
    easy_cat_and_difficult_cat = voc("a").replace("dog</name><difficult>0", "cat</name><difficult>1")
    split = load_dataset(write(tmp_path, {"a.xml": easy_cat_and_difficult_cat})).split()
    both = Results(np.zeros(2, int), split.labelled, np.array([0.5, 0.9]), split.labels)
    assert [evaluate(split, found, engine=engine).ap for found in (both, both.select([0]), both.select([1]))] == [
        1,
        1,
        0,
    ]


def test_a_models_classes_are_matched_in_either_case():
    results = Results(np.zeros(3, int), np.zeros((3, 4)), np.zeros(3), np.arange(3))
    assert results.renumbered(["Cat", "k", "dog"], ["dog", "K", "cat"]).labels.tolist() == [2, 0]


@pytest.mark.slow
def test_many_classes_take_little_memory(tmp_path):
    """All at once, the evaluators hold 200 kB for each class, and a slot for each class in each image."""
    names = [f"class {number}" for number in range(64)]
    boxes = [[{"bbox": [1, 1, 9, 9], "category_id": number + 1}] for number in range(len(names))]
    split = split_of(tmp_path, coco_of(boxes, classes=names))
    found = perfect(split).select(np.arange(0, len(names), 3))
    tracemalloc.start()
    try:
        scores = evaluate(split, found, engine="pycocotools")
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert list(scores.per_class.values()) == [number % 3 == 0 for number in range(len(names))]
    assert peak < 100_000 * len(names)


def test_a_detection_in_an_image_without_objects_is_a_false_alarm(tmp_path, engine):
    split = split_of(tmp_path, coco_of([[[1, 1, 9, 9]], []]))
    found = Results(np.arange(2), split.labelled.repeat(2, axis=0), np.array([0.5, 0.9]), np.zeros(2, int))
    assert evaluate(split, found, engine=engine).ap == 0.5


@pytest.mark.skipif(sys.platform != "linux", reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@pytest.mark.parametrize("chosen", [None, "hotcoco"])
def test_a_forked_child_evaluates_after_its_parent_used_hotcoco(chosen, tmp_path):
    pytest.importorskip("hotcoco")
    split = split_of(tmp_path, coco_of([[[0, 0, 32, 32], [40, 8, 20, 20]]] * 8, (64, 64)))
    expected = evaluate(split, perfect(split), engine="hotcoco").figures

    def check():
        assert evaluate(split, perfect(split), engine=chosen).figures == expected

    child = multiprocessing.get_context("fork").Process(target=check)
    child.start()
    child.join(20)
    child.kill()
    assert child.exitcode == 0
