"""The manual's Python examples, its links, and the example script."""

import re
import runpy

import pytest
import torch
from torchvision.models import WeightsEnum, detection

import tridet
from tests.support.processes import ROOT, as_flags
from tridet.data import make_shapes

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def examples(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize("page", [page for page in PAGES if examples(page)], ids=lambda page: page.name)
def test_a_pages_examples_run_in_order(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {}
    for example in examples(page):
        try:
            exec(compile(example, page.name, "exec"), names)
        except ModuleNotFoundError as error:
            if error.name not in ("pycocotools", "pydantic"):
                raise
            pytest.skip(f"needs {error.name}")


@each_page
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def test_the_api_reference_is_current():
    script = runpy.run_path(ROOT / "docs" / "make_api.py")
    assert script["PAGE"].read_text(encoding="utf-8") == script["page"](), "run docs/make_api.py"


@pytest.mark.slow
def test_the_fine_tuning_script_saves_weights_that_torchvision_loads(tmp_path, monkeypatch):
    pytest.importorskip("pycocotools")
    data = make_shapes(tmp_path, train=2, val=0)
    files = {
        "images": data / "train",
        "labels": data / "annotations" / "instances_train.json",
        "out": tmp_path / "w.pt",
    }
    monkeypatch.setattr("sys.argv", ["finetune", *as_flags(files), "--size", "64", "--scratch"])
    assert runpy.run_path(ROOT / "examples" / "finetune_torchvision.py")["loss"].isfinite()
    detection.fasterrcnn_resnet50_fpn(weights_backbone=None, num_classes=4).load_state_dict(torch.load(files["out"]))


def test_the_readmes_first_model_is_fused_throughout(monkeypatch):
    """It is the model that the README's table times. Random weights stand in for the download."""
    monkeypatch.setattr(WeightsEnum, "get_state_dict", lambda *_, **__: {})
    monkeypatch.setattr(torch.nn.Module, "load_state_dict", lambda *_: None)
    readme = (ROOT / "README.md").read_text(encoding="utf-8")
    names = {}
    exec(re.search(r"^```py\n(.*?)^```", readme, re.DOTALL | re.MULTILINE)[1], names)
    report = tridet.patch.report(names["model"])
    assert not report.left_alone
    assert "model.backbone (all 61 convolutions)" in str(report)
