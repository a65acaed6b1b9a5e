"""No other file stands in for an image, and names decide a split only as documented."""

import cProfile
import functools
import json
import pstats

import pytest

from tests.support.datasets import coco, each, objects_of, scenes, voc, write, yolo
from tridet.data import DataError, check_images, load_dataset
from tridet.runtime.files import RECORD, OutputFolder

NAMES = {"classes.txt": "cat\ndog\n"}
PER_IMAGE = {"voc": ("xml", voc), "yolo": ("txt", yolo)}


def labelled(form, names, folder):
    suffix, content = PER_IMAGE[form]
    return each(names, f"{folder}/{{}}.{suffix}", content) | NAMES


def beside(form, **folders):
    """Images with their labels beside them. A double underscore in a folder's name is a slash."""
    files = {}
    for folder, names in folders.items():
        files |= labelled(form, names, folder.replace("__", "/")) | each(names, folder.replace("__", "/") + "/{}.jpg")
    return files


def members(dataset):
    return {role: "".join(sorted(objects_of(split))) for role, split in dataset.splits.items()}


def checked(path, **options):
    dataset = load_dataset(path, **options)
    check_images(*dataset.splits.values())
    return dataset


@pytest.mark.parametrize(
    "files",
    [
        {"labels.json": coco("b", "cam_b/{}.jpg"), "cam_a/b.jpg": None},
        {"labels.json": coco("b", "cam_b/{}.jpg"), "images/cam_a/b.jpg": None, "images/b.jpg": None},
        {
            "annotations/cam_a.json": coco("b"),
            "annotations/cam_b.json": coco("b", first_id=2),
            "images/cam_a/b.jpg": None,
        },
        {"Annotations/b.xml": voc("b", "cam_b/{}.jpg"), "JPEGImages/cam_a/b.jpg": None},
        {"Annotations/cam_b/b.xml": voc("b"), "JPEGImages/cam_a/b.jpg": None},
        {"labels/cam_b/b.txt": yolo("b"), "images/cam_a/b.jpg": None},
        {"cam_b/b.txt": yolo("b"), "cam_a/b.jpg": None},
        {"labels.json": coco("ab"), "images/a.jpg": None, "masks/b.png": None},
        {"labels.json": coco("ab"), "images/a.jpg": None, "images/a.png": None, "images/b.png": None},
        labelled("voc", "ab", "labels") | {"images/a.jpg": None, "masks/b.png": None, "images/small/b.jpg": None},
        labelled("yolo", "b", "labels") | {"masks/b.png": None},
    ],
)
def test_no_other_file_stands_in_for_a_missing_image(tmp_path, files):
    with pytest.raises(DataError, match=r"b\.jpg is missing"):
        checked(write(tmp_path, files))


@pytest.mark.parametrize("labels", [{"labels.json": coco()}, labelled("voc", "abc", "labels")])
@pytest.mark.parametrize("record", [{}, {RECORD: ""}])
def test_drawings_are_not_read_in_place_of_the_photos(tmp_path, labels, record):
    files = labels | record | each("abc", "photos/2024/{}.jpg") | each("abc", "drawn/{}.jpg") | {"detections.json": []}
    split = checked(write(tmp_path, files)).split()
    assert {split.file(index).parent.name for index in range(3)} == {"2024"}


@pytest.mark.parametrize("form", PER_IMAGE)
@pytest.mark.parametrize(
    ("folders", "expected"),
    [
        ({"test__train": "a", "train__test_tube": "b", "train__val": "c"}, {"train": "bc", "test": "a"}),
        ({"test_tube": "a", "beaker": "bc"}, {"train": "abc"}),
        ({"my_test__cats": "a", "my_test__dogs": "bc"}, {"train": "abc"}),
        ({"train_data__train": "ab", "train_data__val": "c"}, {"train": "ab", "val": "c"}),
        ({"training__train": "a", "training__val": "c", "training__unsorted": "b"}, {"train": "a", "val": "c"}),
        ({"train_set": "ab", "Test_Images": "c"}, {"train": "ab", "test": "c"}),
    ],
)
def test_the_outermost_folder_with_a_splits_name_decides(tmp_path, form, folders, expected):
    assert members(checked(write(tmp_path, beside(form, **folders)))) == expected


def test_one_splits_folder_is_read_whole(tmp_path):
    root = write(tmp_path, beside("voc", test__train="a", test__car="bc"))
    assert members(checked(root / "test")) == {"test": "abc"}


def test_the_images_folders_decide_if_the_labels_lie_together(tmp_path):
    files = labelled("yolo", "abc", "labels") | each("ab", "images/train/{}.jpg") | each("c", "images/val/{}.jpg")
    assert members(checked(write(tmp_path, files))) == {"train": "ab", "val": "c"}


@pytest.mark.parametrize(
    ("folders", "choice", "expected"),
    [
        ({"train_day": "ab", "test_night": "c"}, (["train_day"], "test_night"), {"train": "ab", "val": "c"}),
        ({"pets": "ab", "pets_test": "c"}, (["pets"], "pets_test"), {"train": "ab", "val": "c"}),
        ({"train": "a", "car": "bc"}, (["."], None), {"train": "abc"}),
    ],
)
def test_doubtful_folders_are_refused_until_the_user_chooses(tmp_path, folders, choice, expected):
    write(tmp_path, beside("voc", **folders))
    with pytest.raises(DataError, match=r"cannot tell .* --train-split"):
        load_dataset(tmp_path)
    assert members(checked(tmp_path, train_splits=choice[0], val_split=choice[1])) == expected


@pytest.mark.parametrize(
    "labels", [labelled("yolo", "abc", "labels"), labelled("voc", "abc", "xml"), {"l.json": coco()}]
)
@pytest.mark.parametrize("line", ["./images/{}.jpg", "/home/me/pets/images/{}.jpg", "{}"])
def test_lists_at_the_root_decide(tmp_path, labels, line):
    lists = {"train.txt": f"{line.format('a')}\n{line.format('b')}\n", "val.txt": line.format("c")}
    assert members(checked(write(tmp_path, labels | lists | each("abc", "images/{}.jpg")))) == {
        "train": "ab",
        "val": "c",
    }


def test_a_list_of_other_images_is_refused_unless_the_folders_give_the_splits(tmp_path):
    stale = {"train.txt": "data/obj/z.jpg"}
    with pytest.raises(DataError, match=r"train\.txt lists images such as 'data/obj/z\.jpg'"):
        load_dataset(write(tmp_path / "whole", beside("yolo", pets="abc") | stale))
    dataset = load_dataset(write(tmp_path / "split", beside("yolo", train="ab", val="c") | stale))
    assert (members(dataset), "train.txt is skipped" in dataset.notes[0]) == ({"train": "ab", "val": "c"}, True)


@pytest.mark.parametrize(
    "manifest",
    [
        "nc: 2\ntrain: train.txt\nval: val.txt",
        "names: [cat, dog]\ntrain: [images/a.jpg, images/b.jpg]\nval: images/c.jpg",
        "nc: 2",
    ],
)
def test_a_data_yaml_needs_no_names_and_may_list_images(tmp_path, manifest):
    pytest.importorskip("yaml")
    files = {"data.yaml": manifest, "train.txt": "images/a.jpg\nimages/b.jpg", "val.txt": "images/c.jpg"}
    dataset = checked(write(tmp_path, files | each("abc", "images/{}.jpg") | each("abc", "labels/{}.TXT", yolo)))
    assert [split.object_counts().tolist() for split in dataset.splits.values()] == [[2, 1], [1]]
    assert len(dataset.classes) == 2


def test_keypoint_files_count_if_they_are_alone_and_scores_are_not_labels(tmp_path):
    files = {
        "annotations/person_keypoints_train2017.json": coco(),
        "scores.json": json.dumps({"AP": 0.5, "split": "val", "images": 3}),
        "being_written.json": "",
    }
    assert objects_of(checked(write(tmp_path, files | each("abc", "train2017/{}.jpg"))).split()) == scenes("abc")


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("old/val.txt", "a\n"),
        ("holdout.txt", "images/a.jpg\n"),
        ("test_ids.txt", "a\n"),
        ("val.csv", "id\na\n"),
        ("splits.json", {"train": ["a"], "test": ["b"]}),
        ("more/a.txt", yolo("a")),
        ("more/a.xml", voc("a")),
        ("labels.csv", "filename,xmin,ymin,xmax,ymax\n"),
        ("images/d.heic", b"ftypheic"),
    ],
)
def test_what_looks_like_labels_or_a_list_is_named(tmp_path, name, content):
    files = {"train.json": coco(), name: content, "README.txt": "Pets, version 2"} | each("abc", "images/{}.jpg")
    (note,) = load_dataset(write(tmp_path, files)).notes
    assert str(tmp_path / name) in note


@pytest.fixture
def devkit(tmp_path):
    files = {}
    for year, names, lists in (
        ("2007", "abc", {"train": "a", "val": "b", "trainval": "ab", "test": "c", "fold1": "b"}),
        ("2012", "ab", {"train": "a", "val": "b", "trainval": "ab"}),
    ):
        files |= each(names, f"VOC{year}/Annotations/{{}}{year}.xml", functools.partial(voc, file=f"{{}}{year}.jpg"))
        files |= each(names, f"VOC{year}/JPEGImages/{{}}{year}.jpg")
        for name, listed in lists.items():
            files[f"VOC{year}/ImageSets/Main/{name}.txt"] = "".join(f"{one}{year}\n" for one in listed)
    return write(tmp_path, files)


@pytest.mark.parametrize(
    ("options", "train", "val"),
    [
        ({}, "a2007 a2012", "b2007 b2012"),
        ({"prefer_trainval": True}, "a2007 b2007 a2012 b2012", "c2007"),
        ({"train_splits": ["trainval"], "val_split": "test"}, "a2007 b2007 a2012 b2012", "c2007"),
        ({"train_splits": ["VOC2012/trainval", "VOC2007/train"], "val_split": "fold1"}, "a2012 b2012 a2007", "b2007"),
        ({"train_splits": ["trainval"], "val_split": "VOC2012/val"}, "a2007 b2007 a2012", "b2012"),
        ({"train_splits": ["trainval"]}, "a2007 b2007 a2012 b2012", None),
        ({"train_splits": ["train", "val"]}, "a2007 a2012 b2007 b2012", None),
    ],
)
def test_splits_are_chosen_by_name(devkit, options, train, val):
    splits = load_dataset(devkit, **options).splits
    found = {role: " ".join(map(split.image_id, range(len(split)))) for role, split in splits.items()}
    assert (found["train"], found.get("val")) == (train, val)


def test_any_split_can_be_scored_and_a_wrong_name_is_refused(devkit):
    dataset = load_dataset(devkit)
    assert (len(dataset.split("trainval")), len(dataset.split("VOC2012/val"))) == (4, 1)
    with pytest.raises(DataError, match=r"no split 'tset'; choose from .*VOC2007/test"):
        dataset.split("tset")
    with pytest.raises(DataError, match="is a training image"):
        load_dataset(devkit, train_splits=["train"], val_split="train")


def test_the_description_says_what_was_read_from_where(devkit):
    assert load_dataset(devkit / "VOC2007").describe()[1:3] == [
        "  train: 1 images in JPEGImages, with 2 boxes, from ImageSets/Main/train.txt",
        "  val: 1 images in JPEGImages, with 1 boxes, from ImageSets/Main/val.txt",
    ]


@pytest.mark.parametrize("present", ["a.png", "A.jpg"])
def test_one_file_does_not_answer_for_two_names(tmp_path, present):
    content = coco("ab")
    content["images"][1]["file_name"] = present
    with pytest.raises(DataError, match=r"a\.jpg is missing"):
        checked(write(tmp_path, {"labels.json": content, present: None}))


def test_a_users_own_folder_called_drawn_is_data(tmp_path):
    with OutputFolder(write(tmp_path, beside("voc", drawn="ab", photographed="c"))).writing() as scratch:
        write(scratch, {"detections_val.json": []})
    assert members(checked(tmp_path)) == {"train": "abc"}


def test_the_images_folders_decide_inside_a_folder_named_for_training(tmp_path):
    content = coco()
    for image, split in zip(content["images"], ["train", "val", "test"]):
        image["file_name"] = f"{split}/{image['file_name']}"
    files = {"labels.json": content} | {image["file_name"]: None for image in content["images"]}
    assert members(checked(write(tmp_path / "training_data", files))) == {"train": "a", "val": "b", "test": "c"}


@pytest.mark.parametrize(
    ("files", "path"),
    [
        ({"labels.json": coco()}, "labels.json"),
        ({"annotations/labels.json": coco()}, "annotations/labels.json"),
        (labelled("voc", "abc", "images"), "images"),
    ],
)
def test_a_list_beside_the_path_that_was_given_is_named(tmp_path, files, path):
    write(tmp_path, files | each("abc", "images/{}.jpg") | {"test.txt": "c"})
    (note,) = load_dataset(tmp_path / path).notes
    assert note.endswith("test.txt")


def test_a_data_yaml_that_trains_on_a_test_folder_is_named(tmp_path):
    pytest.importorskip("yaml")
    files = beside("yolo", pets__train="ab", pets__test="c") | {"data.yaml": "train: pets\nnames: [cat, dog]"}
    assert "counts the test folder" in load_dataset(write(tmp_path, files)).notes[0]


def test_images_in_an_unlisted_place_get_advice(tmp_path):
    write(tmp_path, labelled("voc", "abc", "labels") | each("abc", "pics/{}.jpg"))
    assert "rename their folder to 'images'" in load_dataset(tmp_path).notes[-1]


@pytest.mark.parametrize("form", ["coco", "voc", "yolo"])
def test_the_work_of_reading_is_linear_in_folders_that_share_frame_names(tmp_path, form):
    def calls(clips):
        frames = [f"clip{clip}/{name}" for clip in range(clips) for name in "ab"]
        files = each(frames, "images/{}.jpg")
        if form == "coco":
            images = [{"id": frame, "file_name": f"{frame}.jpg"} for frame in frames]
            files["labels.json"] = coco("") | {"images": images}
        else:
            suffix, content = PER_IMAGE[form]
            files |= each(frames, f"labels/{{}}.{suffix}", lambda frame: content(frame[-1]))
        root = write(tmp_path / str(clips), files)
        profile = cProfile.Profile()
        assert len(profile.runcall(load_dataset, root).split()) == len(frames)
        return pstats.Stats(profile).total_calls

    calls(1)  # which does the imports
    assert calls(200) < 10.5 * calls(20)


@pytest.mark.parametrize("manifest", [{}, {"data.yaml": "train: .\nnames: [cat, dog]"}], ids=["no yaml", "yaml"])
def test_a_runs_plots_are_not_background_images(tmp_path, manifest):
    pytest.importorskip("yaml")
    run = {"run.json": {}, "curves.png": None, "precision_recall.png": None}
    scores = {f"scores/{RECORD}": "", "scores/precision_recall_val.png": None}
    files = each("abc", "{}.jpg") | each("abc", "{}.txt", yolo) | NAMES | manifest
    dataset = load_dataset(write(tmp_path, files | run | scores))
    assert (len(dataset.split()), dataset.notes) == (3, ())


def test_a_listed_image_without_labels_is_background_or_missing(tmp_path):
    files = labelled("voc", "ab", "Annotations") | each("abc", "JPEGImages/{}.jpg")
    dataset = checked(write(tmp_path, files | {"train.txt": "a\nc", "val.txt": "b"}))
    assert objects_of(dataset.split("train")) == scenes("a") | {"c": []}
    assert "count as empty" in dataset.notes[0]
    with pytest.raises(DataError, match=r"d\.jpg is missing"):
        checked(write(tmp_path, {"val.txt": "b\nd"}))


@pytest.mark.parametrize("form", ["voc", "yolo", "data.yaml"])
def test_lists_may_give_the_earlier_name_of_their_folder(tmp_path, form):
    files = each("abc", "{}.jpg") | (each("abc", "{}.xml", voc) if form == "voc" else each("abc", "{}.txt", yolo))
    if form == "data.yaml":
        files[form] = "train: train.txt\nval: val.txt\nnames: [cat, dog]"
    write(tmp_path, files | {"train.txt": "old_name/a.jpg\nold_name/b.jpg", "val.txt": "old_name/c.jpg"})
    assert members(checked(tmp_path)) == {"train": "ab", "val": "c"}
    with pytest.raises(DataError, match="cam_b"):
        checked(write(tmp_path, {"val.txt": "cam_b/c.jpg"}))


def test_a_listed_name_that_two_images_have_is_refused(tmp_path):
    with pytest.raises(DataError, match=r"val\.txt: 'a' could be .*cam_a.* or .*cam_b"):
        load_dataset(write(tmp_path, beside("voc", cam_a="ab", cam_b="ac") | {"val.txt": "a"}))


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"images/a.png": None}, r"a\.txt could be the labels of"),
        ({"data.yaml": "train: absent/train\nnames: [cat, dog]"}, "names absent/train as its training images"),
        ({"data.yaml": "train: images\nnames: [cat]"}, "the class is 1"),
        ({"dataset.yaml": "train: images\nnames: [dog, cat]"}, "give the path of one"),
        ({"labels/a.txt": "0 20 15 20 20"}, "must be fractions"),
    ],
)
def test_a_yolo_data_set_that_contradicts_itself_is_refused(tmp_path, files, message):
    pytest.importorskip("yaml")
    sound = labelled("yolo", "ab", "labels") | each("ab", "images/{}.jpg")
    with pytest.raises(DataError, match=message):
        load_dataset(write(tmp_path, sound | {"data.yaml": "train: images\nnames: [cat, dog]"} | files))
