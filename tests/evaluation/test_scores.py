import json

import numpy as np
import pytest

from tests.support.datasets import coco, coco_of, write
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
