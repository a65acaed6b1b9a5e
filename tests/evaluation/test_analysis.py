import json

import numpy as np
import pytest

from tests.support.datasets import coco_of, write
from tridet import models, ops
from tridet.cli import main
from tridet.data import load_dataset
from tridet.evaluation import AnchorAssigner, FCOSAssigner, analyze, assigner_of, choose_input_size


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


def photos(tmp_path, boxes):
    return write(tmp_path, {"labels.json": coco_of(boxes, (3000, 4000))})


def scattered(side, images=6, **fields):
    corners = np.random.default_rng(side).integers(0, 2900, (images, 10, 2)).tolist()
    return [[{"bbox": [x, y, side, side], **fields} for x, y in own] for own in corners]


def test_the_input_size_is_the_smallest_that_reaches_the_objects(tmp_path):
    dataset = load_dataset(photos(tmp_path, scattered(40)))
    config = models.configure("fcos_tiny", 2)

    def recall(sized):
        sizes = {"min_size": sized.min_size, "max_size": sized.max_size}
        return analyze(dataset, assigner=assigner_of(config), **sizes).best_possible_recall

    size = choose_input_size(dataset, config)
    assert recall(config) < 0.3 < recall(config.with_size(size.min_size - 32)) < 0.95 <= recall(size) == size.recall
    assert (size.enough, f"{size.min_size} by at most {size.max_size}" in size.note) == (True, True)


def test_the_input_size_stays_for_large_objects_and_grows_for_a_rare_small_class(tmp_path):
    config = models.configure("fcos_tiny", 2)
    large = scattered(600, images=30)
    assert choose_input_size(load_dataset(photos(tmp_path, large)), config) == (240, 320, 1, True, None)
    mixed = load_dataset(photos(tmp_path, large + scattered(30, images=1, category_id=2)))
    assert choose_input_size(mixed, config).min_size > 400


def test_no_size_within_reason_reaches_specks(tmp_path):
    size = choose_input_size(load_dataset(photos(tmp_path, scattered(6, 2))), models.configure("fcos_tiny", 2))
    assert (size.enough, "--min-size" in size.note) == (False, True)


def test_the_command_takes_trains_model_and_size_and_says_what_it_read(tmp_path, capsys):
    data = photos(tmp_path, scattered(40))
    main(["analyze", "--data", str(data), "--json", "--device", "cpu"])
    found = json.loads(capsys.readouterr().out)
    size = choose_input_size(load_dataset(data), models.configure("fcos_dinov2", 2, preset="task_aligned"), None, 24)
    assert found["preset"] == "task_aligned"
    assert (found["model"], found["min_size"], found["max_size"]) == (models.DEFAULT_MODEL, *size[:2])
    assert found["sources"] == {"train": [str(data / "labels.json")]}


def test_a_box_that_another_nearly_equals_is_called_a_duplicate(tmp_path, capsys):
    write(tmp_path, {"labels.json": coco_of([[[20, 20, 50, 40], [20, 20, 50, 36.8]]], (240, 320))})
    main(["analyze", "--data", str(tmp_path), "--preset", "improved"])
    out = capsys.readouterr().out
    assert ("may be duplicates" in out, "--min-size" in out, "from labels.json" in out) == (True, False, True)


def test_crowds_and_difficult_boxes_are_not_counted_as_objects(tmp_path):
    boxes = [[0, 0, 32, 32], {"bbox": [41, 41, 2, 2], "iscrowd": 1}, {"bbox": [32, 0, 32, 32], "ignore": 1}]
    dataset = load_dataset(write(tmp_path, {"labels.json": coco_of([boxes], (64, 64))}))
    found = analyze(dataset, min_size=64, max_size=64, assigner=FCOSAssigner([16], ops.FCOSConfig.paper()))
    assert (found.boxes, found.ignored, found.missed, found.positives) == (1, 2, 0, 4)
    assert found.most_boxes == dataset.split().most_objects() == 1


def test_duplicates_do_not_raise_the_input_size(tmp_path):
    pair_and_a_small_box = [[500, 500, 900, 900], [500, 500, 900, 890], [2000, 2000, 150, 150]]
    dataset = load_dataset(photos(tmp_path, [pair_and_a_small_box]))
    assert choose_input_size(dataset, models.configure("fcos_tiny", 2)) == (240, 320, 1, True, None)


def analyzed(capsys, *arguments):
    main(["analyze", "--json", *map(str, arguments)])
    return json.loads(capsys.readouterr().out)


def test_on_a_large_gpu_the_command_takes_the_size_of_the_accurate_recipe(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("tridet.training.recipes._gpu_memory", lambda device: 2**40)
    boxes = [[20 + 30 * step, 20, 16, 16] for step in range(10)]
    write(tmp_path, {"labels.json": coco_of([boxes], (256, 384))})
    assert analyzed(capsys, "--data", tmp_path)["min_size"] == 448
    assert analyzed(capsys, "--data", tmp_path, "--recipe", "small")["min_size"] == 384
    assert analyzed(capsys, "--data", tmp_path, "--model", "fcos_dinov2")["min_size"] == 384


def test_lone_bars_have_one_figure_and_their_true_cause(tmp_path, capsys):
    write(tmp_path, {"labels.json": coco_of([[[30, y, 1200, 14]] for y in range(20, 200, 17)], (256, 1280))})
    default = analyzed(capsys, "--data", tmp_path)
    assert default["best_possible_recall"] == 1
    improved = analyzed(capsys, "--data", tmp_path, "--preset", "improved")
    assert improved["best_possible_recall"] < 0.8
    assert {missed["cause"] for missed in improved["missed_objects"]} == {"thin"}
    assert "too thin" in " ".join(improved["notes"])
    assert "%" not in " ".join(default["notes"] + improved["notes"])


@pytest.mark.parametrize(
    ("boxes", "options", "cause"),
    [
        ([[10, 10, 300, 100]], ["--single-level", 8], "long"),
        ([[0, 0, 200, 200]], ["--model", "faster_rcnn_vgg16", "--max-size", 120], "border"),
        ([[33, 33, 30, 30], [32, 34, 16, 28], [48, 34, 16, 28]], ["--preset", "paper"], "hidden"),
    ],
)
def test_other_boxes_are_blamed_only_for_a_box_that_is_assigned_without_them(boxes, options, cause, tmp_path, capsys):
    write(tmp_path, {"labels.json": coco_of([boxes], (240, 320))})
    result = analyzed(capsys, "--data", tmp_path, "--min-size", 240, *options)
    assert [missed["cause"] for missed in result["missed_objects"]] == [cause]


def test_the_command_reads_several_data_sets(tmp_path, capsys):
    first = write(tmp_path / "first", {"labels.json": coco_of([[[20, 20, 50, 40]]], (240, 320))})
    second = write(tmp_path / "second", {"labels.json": coco_of([[[9, 9, 50, 40], [99, 99, 30, 30]]], (240, 320))})
    assert analyzed(capsys, "--data", first, "--data", second)["boxes"] == 3
