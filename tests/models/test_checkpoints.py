import json
import zlib
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

import tridet
from tests.support import toy
from tests.support.released import stand_in, write_released
from tridet.data import make_shapes
from tridet.models import CheckpointError
from tridet.models.weights.checkpoint import Checkpoint
from tridet.training import train

# What release 0.1.0 wrote, less the tensors' values. Never regenerate it.
VERSION_1 = json.loads(Path(__file__).with_name("checkpoint_version_1.json").read_bytes())
# Paused runs of releases 0.1.0 and 0.2.0, which each wrote with `stand_in` values. With them are the first detections
# that the release made from the file, and the loss that it logged on resuming. Never regenerate it.
RELEASED = json.loads(Path(__file__).with_name("released_checkpoints.json").read_bytes())


@pytest.fixture
def saved(tmp_path):
    model = toy.model(classes=2, frozen_norm=True, norm_eps=0.0, preset="paper")
    model.class_names = ("[red]猫", "no")
    model.threshold = 0.37
    tridet.save(model, tmp_path / "model.safetensors")
    return model, tmp_path / "model.safetensors"


def write_version_1(name, path):
    tensors = {key: torch.full(shape, 1e-3) for key, shape in VERSION_1[name]["shapes"].items()}
    checksums = {"weights": 0, "state": 0}
    for key in sorted(tensors):
        part = "state" if key.startswith("training/") else "weights"
        checksums[part] = zlib.crc32(tensors[key].numpy().tobytes(), checksums[part])
    save_file(tensors, path, {"tridet": json.dumps(VERSION_1[name]["header"] | {"crc32": checksums})})


def test_a_model_comes_back_whole(saved):
    model, path = saved
    loaded = tridet.load(path)
    assert (loaded.config, loaded.class_names, loaded.training) == (model.config, model.class_names, False)
    assert loaded.threshold == 0.37
    torch.testing.assert_close(loaded.state_dict(), model.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("name", [name for name in VERSION_1 if not name.startswith("paused")])
def test_format_version_1_still_opens(name, tmp_path):
    write_version_1(name, tmp_path / "model.safetensors")
    model = tridet.load(tmp_path)
    assert (model.class_names, model.threshold) == (("cat", "dog"), None)
    assert json.loads(json.dumps(model.config.to_dict())).items() >= VERSION_1[name]["header"]["config"].items()


@pytest.mark.parametrize("name", [name for name in VERSION_1 if name.startswith("paused")])
def test_a_run_of_format_version_1_still_resumes(name, tmp_path):
    header = VERSION_1[name]["header"]
    write_version_1(name, tmp_path / "model.safetensors")
    data = make_shapes(tmp_path / "shapes", train=8, val=0, size=(48, 64))
    as_first_given = {key: header["run"]["settings"][key] for key in ("recipe", "model", "model_options")}
    result = train(**{"out": tmp_path, "data": str(data), **as_first_given}, resume=True)
    assert (header["run"]["step"], result.step) == (2, 4)
    assert result.model.config == tridet.models.config_from_dict(header["config"])
    assert Checkpoint.read(tmp_path).run["train"] == header["run"]["train"]


@pytest.mark.parametrize("name", RELEASED)
def test_a_released_checkpoint_detects_and_resumes_as_in_its_release(name, tmp_path, monkeypatch):
    monkeypatch.setattr("tridet.training.run.folder.plot_curves", lambda log, path: None)
    expected = RELEASED[name]
    write_released(expected, tmp_path / "model.safetensors")
    image = stand_in("image", [3 * 192 * 256]).view(3, 192, 256) * 5 + 0.5
    [detections] = tridet.load(tmp_path).predict(tridet.Batch.from_lists([image])).to_list()
    for key, values in expected["detections"].items():
        torch.testing.assert_close(detections[key][:5], torch.tensor(values), rtol=1e-4, atol=1e-3)
    lines = []
    data = make_shapes(tmp_path / "shapes", train=8, val=0, size=(48, 64))
    model = train(out=tmp_path, data=data, device="cpu", resume=True, callback=lines.append).model
    assert (lines[-1]["step"], lines[-1]["loss"]) == (4, pytest.approx(expected["last_loss"], rel=1e-3))
    assert (model.category_ids, len(model.trained_on)) == ((1, 2, 3), 7)


@pytest.mark.skipif(not Path("/proc/self/maps").exists(), reason="needs Linux's list of mapped files")
def test_a_checkpoint_is_not_mapped_once_it_is_read(saved):
    """Windows could not replace it."""
    _, path = saved
    checkpoint = Checkpoint.read(path, with_state=True)
    assert checkpoint.weights
    assert str(path) not in Path("/proc/self/maps").read_text()


def test_a_run_of_format_version_1_does_not_resume_on_changed_labels(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_version_1(next(name for name in VERSION_1 if name.startswith("paused")), tmp_path / "model.safetensors")
    make_shapes("shapes", train=8, val=0, size=(48, 64), seed=1)
    with pytest.raises(ValueError, match="cannot resume on other data"):
        train(**{"out": tmp_path}, resume=True)


@pytest.mark.parametrize("threshold", [35, -0.1, float("nan"), "0.5"])
def test_a_threshold_that_is_no_score_is_not_saved(saved, threshold):
    model, path = saved
    model.threshold = threshold
    with pytest.raises(ValueError, match="threshold must be"):
        tridet.save(model, path)
    assert tridet.load(path).threshold == 0.37


def test_damage_is_named(saved):
    _, path = saved
    content = path.read_bytes()
    for damaged, message in [
        (content[:-9], "damaged"),
        (content[:-9] + b"x" * 9, "checksum of its weights"),
        (b"PK", "not a safetensors"),
        (content.replace(b'max_size\\": 320', b'max_size\\": 120'), "checksum of its header"),
        (content.replace(b'format_version\\": 3', b'format_version\\": 9'), "upgrade tridet"),
    ]:
        path.write_bytes(damaged)
        with pytest.raises(CheckpointError, match=message):
            tridet.load(path)


def test_no_flipped_bit_in_a_header_changes_what_is_read(tmp_path):
    path = tmp_path / "model.safetensors"
    weights = {"weight": torch.arange(6.0).view(2, 3)}
    Checkpoint(tridet.models.configure("fcos_tiny", 1), weights, ["cat"], [7], {"step": 3}, {}, 0.4).write(path)
    content = path.read_bytes()
    expected = repr(Checkpoint.read(path))
    for position in range(8 + int.from_bytes(content[:8], "little")):
        damaged = bytearray(content)
        damaged[position] ^= 1 << position % 3
        path.write_bytes(damaged)
        try:
            assert repr(Checkpoint.read(path)) == expected
        except CheckpointError as error:
            assert "damaged" in str(error)  # noqa: PT017
