"""The commands, as a new user meets them."""

import importlib.util
import json
import subprocess
import sys

import numpy as np
import pytest
from PIL import ExifTags, Image

import tridet
from tests.support import toy
from tests.support.datasets import coco, each, voc, write, yolo
from tests.support.processes import ENVIRONMENT
from tridet.cli import main

needs_libraries = pytest.mark.skipif(
    not all(map(importlib.util.find_spec, ["pycocotools", "pydantic"])), reason="needs pycocotools and pydantic"
)
TOY_RUN = ["--backbone", "random", "--model-options", "backbone=toy", "--min-size", 40, "--steps", 1, "--eval-every", 0]


def run(capsys, *words):
    capsys.readouterr()
    status = main(list(map(str, words)))
    return status, *capsys.readouterr()


def contents(folder):
    return {file: file.read_bytes() for file in folder.rglob("*") if file.is_file()}


def detections_in(path):
    return json.loads(path.read_bytes())


def set_threshold(checkpoint, threshold):
    model = tridet.load(checkpoint)
    model.threshold = threshold
    tridet.save(model, checkpoint / "model.safetensors")


@pytest.fixture
def checkpoint(tmp_path):
    """An untrained model that finds boxes of 32 px everywhere."""
    model = toy.model(classes=2, min_size=40, max_size=80, frozen_norm=True, fcos={"score_threshold": 0.0})
    model.head.regression_head.bbox_reg.bias.detach().fill_(2)
    model.class_names = ("cat", "dog")
    tridet.save(model, tmp_path / "run" / "model.safetensors")
    return tmp_path / "run"


@pytest.mark.slow
@needs_libraries
def test_the_demo_learns_and_the_other_commands_agree(capsys, tmp_path):
    demo = tmp_path / "demo"
    assert run(capsys, "demo", "--out", demo)[0] == 0
    assert {"model.safetensors", "log.jsonl", "curves.png", "precision_recall.png"} <= {f.name for f in demo.iterdir()}
    scores = json.loads(run(capsys, "eval", "--data", demo / "shapes", "--checkpoint", demo, "--json")[1])
    assert scores["AP50"] > 0.9
    assert (
        run(capsys, "predict", "--min-score", 0, "--checkpoint", demo, "--out", tmp_path, demo / "shapes" / "val")[0]
        == 0
    )
    assert len(list((tmp_path / "drawn").iterdir())) == 48
    again = run(capsys, "eval", "--data", demo / "shapes", "--detections", tmp_path / "detections.json", "--json")
    assert json.loads(again[1])["AP"] == pytest.approx(scores["AP"], abs=1e-3)

    file = next((demo / "shapes" / "val").iterdir())
    with Image.open(file) as image:
        image.resize((3 * image.width, 3 * image.height)).save(tmp_path / "large.png")
    small, large = tridet.detect(tridet.load(demo), [file, tmp_path / "large.png"], min_score=0.5)
    assert (large["boxes"] - 3 * small["boxes"][0]).abs().amax(1).min() < 6


@needs_libraries
def test_eval_scores_the_images_that_a_run_held_out(tmp_path, capsys):
    content = coco() | {"categories": [{"id": 1, "name": "[bold]猫\x1b[0m"}, {"id": 2, "name": "$\\frac$"}]}
    data = write(tmp_path / "data", each("abc", "{}.jpg") | {"labels.json": content})
    config = (
        write(
            tmp_path,
            {"run.yaml": "backbone: random\nmin-size: 40\nmax_size: 80\nsteps: 9\nmodel_options: {backbone: toy}\n"},
        )
        / "run.yaml"
    )
    status, out, notes = run(
        capsys, "train", "--data", data, "--config", config, "--steps", 2, "--out", tmp_path / "run"
    )
    assert status == 0
    assert "1 images are held out" in notes
    assert "[bold]猫\\x1b[0m" in out
    scores = json.loads(run(capsys, "eval", "--data", data, "--checkpoint", tmp_path / "run", "--json")[1])
    assert (scores["split"], scores["images"]) == ("held-out", 1)


@needs_libraries
def test_eval_scores_the_split_that_a_run_chose(tmp_path, capsys):
    files = each("abc", "JPEGImages/{}.jpg") | each("abc", "Annotations/{}.xml", voc)
    lists = {"ImageSets/Main/train.txt": "a", "ImageSets/Main/val.txt": "b", "ImageSets/Main/test.txt": "c"}
    data = ["--data", write(tmp_path / "data", files | lists)]
    choice = ["--train-split", "train", "val", "--val-split", "test"]
    assert "2 training and 1 validation" in run(capsys, "train", *data, *choice, *TOY_RUN, "--out", tmp_path / "run")[2]
    for options, scored in [([], "c.jpg"), (["--split", "val"], "b.jpg")]:
        out = tmp_path / scored
        options = ["--checkpoint", tmp_path / "run", "--score-threshold", 0, "--out", out, *options]
        notes = run(capsys, "eval", *data, *options)[2]
        assert ("1 of these images are in the split that the run trained on" in notes) == (scored == "b.jpg")
        assert {row["file_name"] for file in out.glob("*.json") for row in detections_in(file)} == {scored}


@needs_libraries
def test_train_and_eval_go_on_without_bad_images_only_if_asked(tmp_path, capsys):
    files = each("abc", "train/{}.jpg") | each("ab", "val/{}.jpg")
    files |= {"train/_annotations.coco.json": coco(), "val/_annotations.coco.json": coco()}
    data = ["--data", write(tmp_path / "data", files | {"train/b.jpg": b"not an image"})]
    for command, bad in [
        (["train", *data, *TOY_RUN, "--out", tmp_path / "run"], "b.jpg"),
        (["eval", *data, "--checkpoint", tmp_path / "run"], "c.jpg"),
    ]:
        status, _, error = run(capsys, *command)
        assert status == 1
        assert bad in error
        assert "--skip-unreadable" in error
        assert run(capsys, *command, "--skip-unreadable")[0] == 0


@needs_libraries
@pytest.mark.parametrize("name", toy.OPTIONS)
def test_detect_changes_the_size_cap_and_thresholds(name, tmp_path):
    model = toy.model(name, min_size=40, max_size=80)
    config = model.config
    shapes = []
    model.backbone.register_forward_pre_hook(lambda module, inputs: shapes.append(inputs[0].shape[2:]))
    image = write(tmp_path, {"a.jpg": None}) / "a.jpg"

    def count(**options):
        return len(tridet.detect(model, image, min_size=160, **{"score_threshold": 0} | options)[0]["boxes"])

    assert count(max_detections=3) == 3
    assert count(max_detections=150, nms_threshold=1) == 150
    assert count(max_detections=5000, nms_threshold=0) < count(max_detections=5000, nms_threshold=1)
    assert count(score_threshold=1) == 0
    assert set(shapes) == {(160, 320)}
    assert model.config is config


@needs_libraries
def test_eval_and_predict_change_the_size_and_cap(checkpoint, tmp_path, capsys):
    data = write(tmp_path / "data", each("abc", "{}.jpg") | {"labels.json": coco()})
    common = ["--checkpoint", checkpoint, "--out", tmp_path / "out", "--min-size", 160, "--max-detections", 250]
    run(capsys, "eval", "--data", data, *common)
    run(capsys, "predict", data, "--no-draw", "--min-score", 0, *common)
    assert [len(detections_in(file)) for file in (tmp_path / "out").glob("*.json")] == [750, 750]


@needs_libraries
@pytest.mark.parametrize(
    ("command", "name"),
    [
        ("predict", "detections.json"),
        ("predict", "drawn/a.jpg"),
        ("eval", "detections_val.json"),
        ("eval", "precision_recall_val.png"),
        ("eval", "confusion_matrix_val.png"),
        ("eval", "worst_val/01.jpg"),
    ],
)
def test_a_command_replaces_its_own_output_and_never_a_users_file(command, name, checkpoint, tmp_path, capsys):
    data = write(tmp_path / "data", each("ab", "val/{}.jpg") | {"val/_annotations.coco.json": coco("ab")})
    out = tmp_path / "out"
    words = [command, "--checkpoint", checkpoint, "--out", out, *(["--data", data] if command == "eval" else [data])]
    assert [run(capsys, *words)[0] for _ in range(2)] == [0, 0]
    (out / name).write_bytes((out / name).read_bytes() + b" edited")
    before = contents(out)
    status, _, error = run(capsys, *words)
    assert (status, contents(out)) == (1, before)
    assert name in error


@needs_libraries
def test_eval_keeps_a_users_picture_beside_the_checkpoint(checkpoint, tmp_path, capsys):
    data = write(tmp_path / "data", each("ab", "val/{}.jpg") | {"val/_annotations.coco.json": coco("ab")})
    before = contents(write(checkpoint, {"precision_recall_val.png": None}))
    status, _, notes = run(capsys, "eval", "--data", data, "--checkpoint", checkpoint)
    assert (status, contents(checkpoint)) == (0, before)
    assert "not saved" in notes


@pytest.mark.parametrize("name", ["shapes/train/000001.jpg", "drawn/000257.jpg", "log.jsonl", None])
def test_the_demo_replaces_only_a_demo(name, checkpoint, tmp_path, capsys):
    out = checkpoint if name is None else write(tmp_path / "out", {name: "mine"})
    before = contents(out)
    assert (run(capsys, "demo", "--out", out)[0], contents(out)) == (1, before)


def test_predict_never_changes_an_input_nor_reads_its_own_drawings(checkpoint, tmp_path, capsys):
    photos = write(tmp_path / "p", {"a.jpg": None})
    predict = ["predict", "--checkpoint", checkpoint, "--out", photos]
    for _ in range(2):
        assert "in 1 images" in run(capsys, *predict, photos)[1]
    before = contents(photos)
    status, _, error = run(capsys, *predict, photos / "a.jpg", photos / "drawn" / "a.jpg")
    assert (status, contents(photos)) == (1, before)
    assert "is an input" in error


def test_drawings_in_a_data_sets_folder_do_not_stand_in_for_its_photos(checkpoint, tmp_path, capsys):
    data = write(
        tmp_path / "data", each("abc", "photos/2024/{}.jpg") | {"labels.json": coco(file="photos/2024/{}.jpg")}
    )
    assert run(capsys, "predict", "--checkpoint", checkpoint, "--out", data, data / "photos")[0] == 0
    split = tridet.data.load_dataset(data).split()
    assert {split.file(index).parent for index in range(3)} == {data / "photos" / "2024"}


def test_predict_writes_only_what_reaches_the_minimum_score(checkpoint, tmp_path, capsys):
    photos = write(tmp_path / "photos", {"a.jpg": None})

    def written(min_score):
        run(capsys, "predict", "--checkpoint", checkpoint, "--out", tmp_path, "--min-score", min_score, photos)
        return detections_in(tmp_path / "detections.json")

    everything = written(0)
    third = everything[2]["score"]
    assert third > everything[-1]["score"]
    assert written(third) == [row for row in everything if row["score"] >= third]  # half precision makes ties


def test_predict_draws_and_writes_from_the_models_threshold(checkpoint, tmp_path, capsys):
    photos = write(tmp_path / "photos", {"a.jpg": None})

    def outputs(*options):
        run(capsys, "predict", "--checkpoint", checkpoint, "--out", tmp_path, *options, photos)
        return detections_in(tmp_path / "detections.json"), (tmp_path / "drawn" / "a.jpg").read_bytes()

    threshold = outputs("--min-score", 0)[0][0]["score"]
    without = outputs()
    chosen = outputs("--min-score", threshold)
    set_threshold(checkpoint, threshold)
    assert all(own != other for own, other in zip(chosen, without))
    assert outputs() == chosen
    assert outputs("--min-score", 0.5) == without


@needs_libraries
def test_eval_also_scores_the_checkpoints_own_threshold(checkpoint, tmp_path, capsys):
    data = write(tmp_path / "data", each("abc", "{}.jpg") | {"labels.json": coco()})
    words = ["eval", "--data", data, "--checkpoint", checkpoint]
    set_threshold(checkpoint, 0.99)
    assert "checkpoint's threshold, 0.99: precision -, recall 0.000" in run(capsys, *words)[1]
    assert json.loads(run(capsys, *words, "--json")[1])["at_checkpoint_threshold"]["misses"] == 4


@needs_libraries
def test_eval_helps_to_decide_on_a_file_of_detections(tmp_path, capsys):
    data = write(tmp_path / "data", {"labels.json": coco()})
    found = [box | {"score": score} for box, score in zip(coco()["annotations"], (0.9, 0.8, 0.7, 0.3))]
    found[3]["category_id"] = 2
    words = ["eval", "--data", data, "--detections", write(tmp_path, {"found.json": found}) / "found.json"]
    scores = json.loads(run(capsys, *words, "--json")[1])
    assert (scores["threshold"], scores["at"]["precision"], scores["at"]["recall"]) == (0.5, 1, 0.75)
    by_score = scores["by_score"]
    assert (by_score["min_score"][3], by_score["per_class"]["dog"]["precision"][3]) == (0.2, 2 / 3)
    assert [image["file_name"] for image in scores["worst_images"]] == ["c.jpg"]

    out = tmp_path / "out"
    status, text, notes = run(capsys, *words, "--min-score", 0.2, "--out", out)
    assert (status, "cat as dog (1)" in text, "the worst images are not drawn" in notes) == (0, True, True)
    assert {file.stem.rpartition("_")[0] for file in out.glob("*.png")} == {
        "precision_recall",
        "by_score",
        "confusion_matrix",
    }
    write(data, each("abc", "{}.jpg"))
    for min_score, pictures in [(1, 3), (0.5, 1)]:
        run(capsys, *words, "--min-score", min_score, "--out", out)
        assert len(list(out.glob("worst_*/*.jpg"))) == pictures


@needs_libraries
def test_evals_pictures_are_not_read_as_data(checkpoint, tmp_path, capsys):
    data = write(tmp_path / "data", each("abc", "{}.jpg") | each("abc", "{}.txt", yolo) | {"classes.txt": "cat\ndog"})
    assert run(capsys, "eval", "--data", data, "--checkpoint", checkpoint, "--out", data)[0] == 0
    dataset = tridet.data.load_dataset(data)
    assert (len(dataset.split()), dataset.notes) == (3, ())


def test_predict_goes_on_past_a_cut_photo_and_says_so(checkpoint, tmp_path, capsys):
    photos = write(tmp_path / "photos", each("ac", "{}.jpg") | {"d.heic": b"ftypheic"})
    Image.effect_noise((100, 80), 64).save(photos / "b.jpg")
    (photos / "b.jpg").write_bytes((photos / "b.jpg").read_bytes()[:2000])
    status, _, error = run(
        capsys, "predict", "--min-score", 0, "--checkpoint", checkpoint, "--out", tmp_path / "out", photos
    )
    assert status == 1
    assert "b.jpg" in error
    assert "heic" in error.lower()
    assert {row["file_name"] for row in detections_in(tmp_path / "out" / "detections.json")} == {"a.jpg", "c.jpg"}
    assert {file.name for file in (tmp_path / "out" / "drawn").iterdir()} == {"a.jpg", "c.jpg"}


@needs_libraries
def test_pycocotools_scores_predicts_output_as_eval_does(checkpoint, tmp_path, capsys):
    """The validation split numbers its categories differently, and was labelled before its EXIF rotation."""
    from pycocotools.coco import COCO
    from pycocotools.cocoeval import COCOeval

    labels = {"train/_annotations.coco.json": coco("c"), "val/_annotations.coco.json": coco("ab", "{}.jpg", 7, 5)}
    data = write(tmp_path / "data", each("c", "train/{}.jpg") | each("ab", "val/{}.jpg") | labels)
    turned = Image.Exif()
    turned[ExifTags.Base.Orientation] = 6
    Image.linear_gradient("L").resize((80, 40)).save(data / "val" / "a.jpg", exif=turned)
    common = ["--checkpoint", checkpoint, "--data", data, "--nms-threshold", 1]
    ours = json.loads(run(capsys, "eval", *common, "--json")[1])["AP"]
    assert run(capsys, "predict", *common, "--out", tmp_path / "out", data / "val")[0] == 0
    truth = COCO(data / "val" / "_annotations.coco.json")
    truth.dataset["info"] = {}
    for box in truth.anns.values():
        box |= {"iscrowd": 0, "area": box["bbox"][2] * box["bbox"][3]}
    theirs = COCOeval(truth, truth.loadRes(str(tmp_path / "out" / "detections.json")), "bbox")
    theirs.evaluate()
    theirs.accumulate()
    theirs.summarize()
    assert 0 < ours == pytest.approx(theirs.stats[0])


@pytest.mark.parametrize("options", [[], ["--preset", "paper", "--single-level", 16], ["--model", "faster_rcnn_vgg16"]])
def test_analyze_needs_no_images(options, tmp_path, capsys):
    data = write(tmp_path, {"labels.json": coco()})
    found = json.loads(run(capsys, "analyze", "--data", data, "--json", *options)[1])
    assert (found["images"], found["boxes"], found["best_possible_recall"]) == (3, 4, 1)
    assert "Best possible recall" in run(capsys, "analyze", "--data", data, *options)[1]


@pytest.mark.slow
def test_check():
    pytest.importorskip("triton")
    environment = {name: value for name, value in ENVIRONMENT.items() if name != "TRITON_INTERPRET"}
    out = subprocess.check_output([sys.executable, "-m", "tridet", "check", "fcos_assign"], env=environment, text=True)
    assert "ok     fcos_assign" in out


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["train"], "give --data"),
        (["train", "--data", "absent"], "no data set at"),
        (["train", "--data", ".", "--model", "yolo"], "there is no model"),
        (["train", "--data", ".", "--epochs", "many"], "epochs cannot be 'many'"),
        (["train", "--data", ".", "--model-options", "centerness=flase"], "centerness cannot be 'flase'"),
        (["eval", "--data", ".", "--checkpoint", "absent", "--nms-threshold", "60"], "nms_threshold cannot be 60"),
        (["eval", "--data", ".", "--detections", "absent", "--min-size", "60"], "give --checkpoint"),
        (["eval", "--data", ".", "--detections", "absent", "--min-score", "nan"], "must be a finite number"),
        (["eval", "--data", ".", "--checkpoint", "absent", "--min-score", "50"], "must be from 0 to 1"),
        (["predict", "--checkpoint", "absent", "--out", "x", "y.jpg"], "no checkpoint"),
        (["tune", "--device", "cpu"], "needs a GPU"),
    ],
)
def test_a_mistake_gets_one_line(words, message, capsys, tmp_path, monkeypatch):
    pytest.importorskip("pydantic")
    monkeypatch.chdir(tmp_path)
    status, out, error = run(capsys, *words)
    assert (status, out, error.count("\n")) == (1, "", 1)
    assert message in error
    assert not list(tmp_path.iterdir())


def test_the_ops_work_without_triton():
    script = (
        "import sys; sys.modules['triton'] = None\n"
        "import torch, tridet\n"
        "assert tridet.ops.box_iou(torch.tensor([[0., 0, 2, 2]]), torch.tensor([[0., 0, 2, 1]])) == 0.5\n"
        "assert not any(name.startswith('tridet_kernels') for name in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], env=ENVIRONMENT, check=True)


def test_running_out_of_memory_names_the_options_that_take_less(monkeypatch, capsys):
    def exhausted(arguments):
        raise RuntimeError("CUDA out of memory. Tried to allocate 2.00 GiB")

    monkeypatch.setattr("tridet.cli.train.run", exhausted)
    assert main(["train", "--data", "cells", "--out", "run", "--no-capture"]) == 1
    [line] = capsys.readouterr().err.splitlines()
    assert all(option in line for option in ("--batch-size", "--accumulate", "--no-capture"))


@needs_libraries
@pytest.mark.parametrize(
    "words",
    [
        "predict a.jpg --out a --out=b",
        "predict a.jpg --draw --no-draw",
        "train --epochs 1 --epochs 2",
        "eval --json --json",
    ],
)
def test_a_repeated_flag_is_an_error(capsys, words):
    status, _, error = run(capsys, *words.split())
    assert status == 2
    assert "is given more than once" in error


@needs_libraries
def test_predict_names_the_cap_that_cuts_its_result(capsys, tmp_path, checkpoint):
    words = [
        "predict",
        write(tmp_path, {"a.jpg": None}) / "a.jpg",
        "--checkpoint",
        checkpoint,
        "--out",
        tmp_path / "out",
    ]
    assert "3 detections that reach" in run(capsys, *words, "--no-draw", "--min-score", 0, "--max-detections", 3)[2]
    assert "--max-detections" not in run(capsys, *words, "--no-draw", "--min-score", 0.9, "--max-detections", 3)[2]


@needs_libraries
def test_two_16_bit_data_sets_give_the_model_their_classes_and_one_scale(capsys, tmp_path):
    for name, frames in (("x", {"a": 30510, "c": 30200}), ("y", {"b": 30100, "c": 30300})):
        write(tmp_path / name, each(frames, "{}.xml", lambda frame: voc(frame, "{}.png")))
        for frame, warmth in frames.items():
            values = np.full((40, 80), 30000, np.uint16)
            values[:, :40] = warmth
            Image.fromarray(values).save(tmp_path / name / f"{frame}.png")
    both = ["--data", tmp_path / "x", "--data", tmp_path / "y"]
    assert run(capsys, "train", *both, *TOY_RUN, "--out", tmp_path / "run")[0] == 0
    model = tridet.load(tmp_path / "run")
    low, high = model.config.pixel_range
    assert (model.class_names, low) == (("cat", "dog"), 30000)
    assert high in (30300, 30510)  # one of the images is held out
    words = ["--checkpoint", tmp_path / "run", "--out", tmp_path / "out", "--min-score", 1]
    assert run(capsys, "predict", tmp_path / "y/b.png", *words)[0] == 0
    with Image.open(tmp_path / "out/drawn/b.jpg") as drawn:
        assert drawn.getpixel((9, 9))[0] == pytest.approx(255 * 100 / (high - low), abs=2)


@needs_libraries
def test_eval_names_a_cap_below_an_images_objects(capsys, tmp_path, checkpoint):
    data = write(tmp_path / "data", {"labels.json": coco("a"), "a.jpg": None})
    words = ["eval", "--data", data, "--checkpoint", checkpoint, "--json"]
    assert "raise --max-detections" in run(capsys, *words, "--max-detections", 1)[2]
    assert "raise --max-detections" not in run(capsys, *words)[2]
