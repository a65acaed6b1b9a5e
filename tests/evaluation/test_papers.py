"""The commands of docs/papers.md, for a step or two, on a few images that lie as the real data does."""

import re
import shlex

import pytest

from tests.support.datasets import coco, each, voc, write
from tests.support.processes import ROOT
from tridet.cli import main

pytest.importorskip("pycocotools")
pytest.importorskip("pydantic")
BLOCKS = re.findall(r"^```sh\n(.*?)^```", (ROOT / "docs" / "papers.md").read_text("utf-8"), re.DOTALL | re.MULTILINE)
SHORT = ["--steps", "1", "--min-size", "192", "--max-size", "384", "--batch-size", "1", "--backbone", "random"]


def coco_files():
    files = each("ab", "coco/train2017/{}.jpg") | each("c", "coco/val2017/{}.jpg") | {"coco/test2017/d.jpg": None}
    for split, names in {"train2017": "ab", "val2017": "c"}.items():
        labels = coco(names, first_id=len(names) * 100)
        files[f"coco/annotations/instances_{split}.json"] = labels
        files[f"coco/annotations/person_keypoints_{split}.json"] = labels | {"annotations": []}
        captions = [{"id": 1, "image_id": image["id"], "caption": "Pets."} for image in labels["images"]]
        files[f"coco/annotations/captions_{split}.json"] = {"images": labels["images"], "annotations": captions}
    return files


def voc_files(year, prefix, lists):
    root = f"VOCdevkit/VOC{year}"
    names = "".join(lists.values())
    files = each(names, f"{root}/JPEGImages/{prefix}{{}}.jpg") | each("a", f"{root}/SegmentationClass/{prefix}{{}}.png")
    files |= each(names, f"{root}/Annotations/{prefix}{{}}.xml", lambda name: voc(name, prefix + "{}.jpg"))
    for split, own in (lists | {"trainval": lists["train"] + lists["val"]}).items():
        files[f"{root}/ImageSets/Main/{split}.txt"] = "".join(f"{prefix}{name}\n" for name in own)
        files[f"{root}/ImageSets/Main/cat_{split}.txt"] = "".join(f"{prefix}{name} -1\n" for name in own)
        files[f"{root}/ImageSets/Segmentation/{split}.txt"] = f"{prefix}{own[0]}\n"
    return files


def real_layouts(folder):
    old = voc_files(2007, "00000", {"train": "a", "val": "b", "test": "c"})
    return write(folder, coco_files() | old | voc_files(2012, "2008_00000", {"train": "a", "val": "b"}))


@pytest.mark.slow
@pytest.mark.parametrize("block", BLOCKS, ids=lambda block: re.search(r"--out (\w+)", block)[1])
def test_a_command_trains_and_scores_on_the_papers_splits(block, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(real_layouts(tmp_path))
    for line in filter(None, block.splitlines()):
        _, *words = shlex.split(line)
        status = main(words + SHORT if words[0] == "train" else words)
        out, notes = capsys.readouterr()
        assert status == 0, notes
        assert ("VOC07 mAP" if "--voc07" in words else "AP50") in out
        if words[0] == "train":
            assert f"{4 if 'voc0712' in words else 2} training and 1 validation" in notes
        else:
            assert re.match("1 (val|test) images", out)
