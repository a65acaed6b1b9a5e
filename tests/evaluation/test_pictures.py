import numpy as np
import pytest
from PIL import Image

from tests.support.datasets import coco_of, write
from tridet.data import DataError, load_dataset
from tridet.evaluation import (
    Counts,
    Results,
    evaluate,
    plot_by_score,
    plot_confusion_matrix,
    plots,
    save_worst_images,
    worst,
    worst_images,
)

pytest.importorskip("pycocotools")
pytest.importorskip("matplotlib")
BOXES = [[20 + 100 * place, 100, 60, 60] for place in range(4)]


@pytest.fixture
def scene(tmp_path):
    """The first image is all right, and the second has a miss. The third has one of each outcome."""
    labels = [[BOXES[0]], [BOXES[0]], [BOXES[0], BOXES[1], {"bbox": BOXES[2], "iscrowd": 1}]]
    data = write(tmp_path / "data", {"labels.json": coco_of(labels, (200, 420))})
    for number in (1, 2, 3):
        Image.new("RGB", (420, 200), (number, 0, 0)).save(data / f"{number}.jpg")
    split = load_dataset(data).split()
    boxes = np.array(BOXES, dtype=float)[[0, 0, 2, 3, 1]]
    results = Results(np.array([0, 2, 2, 2, 2]), boxes, np.array([0.9, 0.8, 0.7, 0.6, 0.1]), np.zeros(5, int))
    return split, results, evaluate(split, results)


@pytest.fixture
def figures(monkeypatch):
    saved = []
    save = plots._save
    monkeypatch.setattr(plots, "_save", lambda figure, path: saved.append(figure) or save(figure, path))
    return saved


def test_the_worst_images_have_the_most_mistakes(scene):
    scores = scene[2]
    assert worst_images(scores, 0.5) == [(2, Counts(1, 1, 1)), (1, Counts(0, 0, 1))]
    assert worst_images(scores, 0.05) == [(1, Counts(0, 0, 1)), (2, Counts(2, 1, 0))]
    assert worst_images(scores, limit=1) == worst_images(scores, scores.threshold)[:1]


@pytest.mark.parametrize("longest_side", [1600, 400])
def test_each_outcome_has_its_colour(scene, tmp_path, monkeypatch, longest_side):
    monkeypatch.setattr(worst, "_LONGEST_SIDE", longest_side)
    halves = []
    join = worst.side_by_side
    monkeypatch.setattr(worst, "side_by_side", lambda title, panels: halves.extend(panels) or join(title, panels))
    paths = save_worst_images(tmp_path / "worst", *scene, 0.5)
    assert paths == sorted((tmp_path / "worst").iterdir()) == [tmp_path / "worst" / f"0{n}.jpg" for n in (1, 2)]

    def edges(picture):
        scale = picture.width / 420
        colours = [picture.getpixel((int(x * scale), int(130 * scale))) for x, *_ in BOXES]
        return [colour if max(colour) > 50 else None for colour in colours]

    (labels, _), (detections, key) = halves[:2]
    assert edges(labels) == [worst.DETECTED, worst.FALSE_NEGATIVE, worst.IGNORED, None]
    assert edges(detections) == [worst.TRUE_POSITIVE, None, worst.IGNORED, worst.FALSE_POSITIVE]
    assert [words for words, _ in key] == [
        "Detections from 0.5",
        "true positives: 1",
        "false positives: 1",
        "ignored: 1",
    ]


def test_pictures_need_the_scored_results_and_replace_no_photo(scene, tmp_path):
    split, results, scores = scene
    with pytest.raises(ValueError, match="not those of these results"):
        save_worst_images(tmp_path, split, results.select([0]), scores)
    (tmp_path / "01.jpg").symlink_to(split.file(0))
    with pytest.raises(DataError, match="would replace the image"):
        save_worst_images(tmp_path, *scene)


def test_the_plot_by_score_has_the_figures_of_each_threshold(scene, tmp_path, figures):
    scores = scene[2]
    plot_by_score(scores, tmp_path / "plot.png")
    for axes, name in zip(figures[0].axes, ("precision", "recall", "f1")):
        _, overall, threshold = axes.lines
        assert threshold.get_xdata()[0] == scores.threshold
        for min_score, value in overall.get_xydata()[::25]:
            assert getattr(scores.at(min_score).overall, name) == (None if np.isnan(value) else pytest.approx(value))


def test_of_many_classes_the_plot_names_those_with_mistakes_as_plain_text(tmp_path, figures, monkeypatch):
    monkeypatch.setattr(plots, "_NAMED_ROWS", 2)
    classes = ["right", "$\\frac$", "also right", "_hidden", "unused"]
    labels = [[{"bbox": box, "category_id": 1 + label} for label, box in enumerate(BOXES)]]
    split = load_dataset(write(tmp_path, {"labels.json": coco_of(labels, (200, 420), classes)})).split()
    scores = evaluate(split, Results(np.zeros(3, int), split.labelled[:3], np.ones(3), np.array([0, 3, 2])))
    plot_confusion_matrix(scores, tmp_path / "matrix.png")
    plot_by_score(scores, tmp_path / "by_score.png")
    [axes] = figures[0].axes
    assert [text.get_text() for text in axes.get_yticklabels()] == [*classes[1::2], "other classes", "background"]
    assert {text.get_position()[::-1]: text.get_text() for text in axes.texts} == {
        (0, 1): "1",
        (1, 3): "1",
        (2, 2): "2",
    }
    assert set(classes[:4]) < {text.get_text() for text in figures[1].legends[0].get_texts()}


def test_nothing_to_find_and_nothing_found(tmp_path):
    split = load_dataset(write(tmp_path, {"labels.json": coco_of([[BOXES[0]], []], (200, 420))})).split().subset([1])
    scores = evaluate(split, Results.concat([]))
    plot_by_score(scores, tmp_path / "by_score.png")
    plot_confusion_matrix(scores, tmp_path / "matrix.png")
    assert save_worst_images(tmp_path, split, Results.concat([]), scores) == []
    assert scores.to_dict()["by_score"]["f1"] == [None] * 19
