import numpy as np
import pytest

from tests.support.datasets import coco_of, write
from tridet.data import load_dataset
from tridet.evaluation import Counts, Results, evaluate, matching

pytest.importorskip("pycocotools")
CLASSES = ("cat", "dog", "unseen")


def split_of(tmp_path, boxes, classes=CLASSES):
    return load_dataset(write(tmp_path, {"labels.json": coco_of(boxes, (99, 99), classes)}) / "labels.json").split()


def results_of(*rows):
    """From rows of image, label, score and xywh."""
    table = np.array(rows, dtype=float).reshape(-1, 7)
    return Results(table[:, 0].astype(int), table[:, 3:], table[:, 2], table[:, 1].astype(int))


@pytest.fixture(params=range(3))
def scene(request, tmp_path):
    """Whole boxes in a small area, so that equal scores, equal IoUs and IoUs of exactly 0.5 are all common."""
    random = np.random.default_rng(request.param)

    def boxes(count):
        return np.concatenate([random.integers(0, 4, (count, 2)), random.integers(3, 7, (count, 2))], axis=1) * 4.0

    def fields(box):
        return {"bbox": box, "category_id": int(random.integers(1, 3)), "iscrowd": int(random.random() < 0.1)}

    split = split_of(tmp_path, [list(map(fields, boxes(number % 10).tolist())) for number in range(30)])
    split.difficult[:] = ~split.crowd & (random.random(len(split.labels)) < 0.15)
    images, labels = random.integers(0, 30, 500), random.choice(3, 500, p=[0.45, 0.45, 0.1])
    return split, Results(images, boxes(500), random.integers(1, 30, 500) / 30, labels)


def pycocotools_outcomes(split, results, limit):
    """The rows of the hits and of the false alarms, and the rows of the missed boxes."""
    from pycocotools.coco import COCO
    from pycocotools.cocoeval import COCOeval

    truth = COCO()
    truth.dataset = {
        "info": {},
        "images": [{"id": image} for image in range(len(split))],
        "categories": [{"id": label} for label in range(len(split.classes))],
        "annotations": [
            {"id": row + 1, "image_id": image, "category_id": split.labels[row], "bbox": split.labelled[row].tolist()}
            | {"iscrowd": int(split.crowd[row]), "area": -1 if split.difficult[row] else 1}
            for row, image in enumerate(split.box_images())
        ],
    }
    truth.createIndex()
    found = np.column_stack([results.images, results.boxes, results.scores, results.labels])
    stock = COCOeval(truth, truth.loadRes(found), "bbox")
    stock.params.maxDets, stock.params.iouThrs, stock.params.areaRng = [limit], [0.5], [[0, 1e10]]
    stock.evaluate()
    hits, false_alarms, misses = [], [], []
    for image in filter(None, stock.evalImgs):
        for number, box, ignored in zip(image["dtIds"], image["dtMatches"][0], image["dtIgnore"][0]):
            if not ignored:
                (hits if box else false_alarms).append(number - 1)
        boxes = zip(image["gtIds"], image["gtMatches"][0], image["gtIgnore"])
        misses += [number - 1 for number, detection, ignored in boxes if not detection and not ignored]
    return sorted(hits), sorted(false_alarms), sorted(misses)


@pytest.mark.parametrize("limit", [100, 4])
def test_each_detection_has_the_outcome_that_pycocotools_gives_it(scene, limit, monkeypatch):
    monkeypatch.setattr(matching, "_PAIRS_AT_ONCE", 40)
    matches = evaluate(*scene, limit).matches
    ours = matches.is_true_positive, matches.is_false_positive, matches.is_object & np.isinf(matches.matched_scores)
    assert tuple(np.flatnonzero(mask).tolist() for mask in ours) == pycocotools_outcomes(*scene, limit)


def test_a_threshold_gives_what_pycocotools_makes_of_the_detections_that_reach_it(scene):
    split, results = scene
    scores = evaluate(split, results)
    overall, dogs = scores.by_score(), scores.by_score("dog")
    f1 = []
    for place, score in enumerate(overall.scores):
        kept = results.select(results.scores >= score)
        hits, false_alarms, misses = pycocotools_outcomes(split, kept, 100)
        precision, recall = len(hits) / len(hits + false_alarms), len(hits) / len(hits + misses)
        f1.append(2 * precision * recall / (precision + recall))
        point = scores.at(score)
        assert [column[place] for column in overall[1:]] == pytest.approx([precision, recall, f1[-1]])
        assert [point.overall.precision, point.overall.recall, point.overall.f1] == pytest.approx(
            [precision, recall, f1[-1]]
        )
        groups = kept.labels[hits], kept.labels[false_alarms], split.labels[misses]
        expected = [Counts(*((labels == label).sum() for labels in groups)) for label in range(3)]
        assert list(point.per_class.values()) == expected
        assert dogs.f1[dogs.scores >= score][-1:].sum() == pytest.approx(expected[1].f1)

        matrix = point.confusion_matrix()
        assert matrix.diagonal().tolist() == [counts.hits for counts in expected] + [0]
        assert matrix.sum(axis=0)[:-1].tolist() == [counts.hits + counts.false_alarms for counts in expected]
        assert matrix.sum(axis=1)[:-1].tolist() == [counts.hits + counts.misses for counts in expected]
    assert scores.at().overall.f1 == pytest.approx(max(f1))


@pytest.mark.parametrize(
    ("hit", "false_alarm", "threshold"),
    [(0.9, 0.3, 0.6), (0.4127, 0.4119, 0.412), (0.8, 0.9, 0.4), (0.5, 0.5, 0.25), (-2, -4, -3), (-2, -1, -2)],
)
def test_the_threshold_is_a_short_number_between_two_scores(tmp_path, hit, false_alarm, threshold):
    split = split_of(tmp_path, [[[0, 0, 9, 9]]])
    scores = evaluate(split, results_of((0, 0, hit, 0, 0, 9, 9), (0, 0, false_alarm, 50, 50, 9, 9)))
    assert scores.threshold == threshold


@pytest.mark.parametrize("rows", [[], [(0, 0, 0.7, 50, 50, 9, 9)]])
def test_without_a_hit_there_is_no_threshold(tmp_path, rows):
    scores = evaluate(split_of(tmp_path, [[[0, 0, 9, 9]]]), results_of(*rows))
    assert (scores.threshold, scores.at().min_score, scores.at().overall) == (None, 0.5, Counts(0, len(rows), 1))
    assert scores.at().per_class["dog"].f1 is None


def test_the_confusion_matrix(tmp_path):
    cats = [[20 * place, 0, 9, 9] for place in range(3)]
    crowd = {"bbox": [0, 50, 40, 40], "iscrowd": 1}
    found = results_of(
        (0, 1, 0.9, *cats[0]),  # a dog on the first cat,
        (0, 2, 0.8, *cats[0]),  # which is in one cell only,
        (0, 0, 0.2, *cats[0]),  # and is found at a low score
        (0, 0, 0.7, *cats[1]),
        (0, 0, 0.6, *cats[1]),  # the second cat again
        (0, 0, 0.9, 5, 55, 9, 9),  # a cat in a crowd of cats
        (0, 1, 0.9, 5, 55, 9, 9),  # and a dog there
    )
    scores = evaluate(split_of(tmp_path, [[*cats, crowd]]), found)
    assert scores.at(0.5).confusion_matrix().tolist() == [[1, 1, 0, 1], [0] * 4, [0] * 4, [1, 1, 1, 0]]
    assert scores.at(0.1).confusion_matrix().tolist() == [[2, 0, 0, 1], [0] * 4, [0] * 4, [1, 2, 1, 0]]
    assert {"truth": "cat", "detected": None, "count": 1} in scores.at(0.5).to_dict()["confusion"]


def test_mistakes_are_named(tmp_path):
    scores = evaluate(split_of(tmp_path, [[[0, 0, 9, 9]]]), results_of())
    with pytest.raises(ValueError, match="no class 'cow'"):
        scores.by_score("cow")
    with pytest.raises(ValueError, match="finite"):
        scores.at(float("nan"))
