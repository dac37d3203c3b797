"""No path leaves the data folder, and no error tells what lies outside it."""

import json
import os
import shutil

import pytest
from safetensors.numpy import save_file

from checkpoints.samples import MODEL, VARIABLE, assert_same, load, ramp, read
from outboard_proto import errors
from outboard_server.checkpoints import open_checkpoint


@pytest.fixture
def private(data):
    """Valid checkpoints, just outside the data folder."""
    folder = shutil.copytree(data / "training", data.parent / "data-private")
    save_file({"w": ramp(2)}, folder / "model.safetensors")
    return folder


def assert_refused_blindly(data, private, path):
    messages = []
    for _ in "with the outside folder", "without":
        with pytest.raises(errors.PermissionDenied) as caught:
            open_checkpoint(data, path)
        messages.append(str(caught.value))
        shutil.rmtree(private, ignore_errors=True)
    assert messages[0] == messages[1]
    assert "private" not in messages[0].replace(path, "")


@pytest.mark.parametrize(
    "path",
    [
        "..",
        "../data-private/ckpt-2",
        "training/../../data-private",
        "../data-private/../data/training",
        "{private}/model.safetensors",
        "{data}/training",
    ],
)
def test_paths_that_leave(data, private, path):
    assert_refused_blindly(data, private, path.format(data=data, private=private))


@pytest.mark.parametrize("outside", ["{private}", "../../data-private", "{data}/../data-private"])
@pytest.mark.parametrize(
    ("link", "target", "path"),
    [
        ("link", "", "training/link/ckpt-2"),
        ("model.safetensors", "model.safetensors", "training"),
        ("checkpoint", "checkpoint", "training"),
        ("ckpt-2.index", "ckpt-2.index", "training/ckpt-2"),
        ("ckpt-2.data-00000-of-00001", "ckpt-2.data-00000-of-00001", "training"),
    ],
)
def test_links_that_leave(data, private, outside, link, target, path):
    (data / "training" / link).unlink(missing_ok=True)
    (data / "training" / link).symlink_to(f"{outside.format(data=data, private=private)}/{target}")
    assert_refused_blindly(data, private, path)


@pytest.mark.parametrize("outside", ["{private}", "../data-private"])
def test_index_that_names_an_outside_shard(data, private, outside):
    shard = f"{outside.format(private=private)}/model.safetensors"
    (data / "index.json").write_text(json.dumps({"weight_map": {"w": shard}}))
    assert_refused_blindly(data, private, "index.json")


def test_checkpoint_file_that_names_an_outside_bundle(data, private):
    (data / "checkpoint").write_text(f'model_checkpoint_path: "{private}/ckpt-2"')
    with pytest.raises(errors.NotFound, match=r"'ckpt-2\.index'") as caught:
        open_checkpoint(data, "checkpoint")
    assert "private" not in str(caught.value)
    (data / "checkpoint").write_text('model_checkpoint_path: "../data-private/ckpt-2"')
    assert_refused_blindly(data, private, "checkpoint")


def test_folder_swapped_for_a_link_after_opening(data, private):
    opened = open_checkpoint(data, "training")
    shutil.rmtree(data / "training")
    (data / "training").symlink_to(private)
    with pytest.raises(errors.PermissionDenied):
        read(opened, VARIABLE.format("bias"))


def test_links_that_stay_inside(data, tmp_path):
    snapshot = data / "hub/snapshots/main"
    snapshot.mkdir(parents=True)
    save_file(MODEL, data / "hub/0123abcd")
    (snapshot / "model.safetensors").symlink_to("../../0123abcd")
    (tmp_path / "alias").symlink_to(data)
    (data / "hub/by-real-name").symlink_to(snapshot)
    (data / "hub/by-alias").symlink_to(tmp_path / "alias/training")
    for path in "hub/snapshots/main", "hub/by-real-name", "hub/by-alias", "hub/../training":
        assert_same(load(tmp_path / "alias", path), MODEL)


@pytest.mark.parametrize("name", ["model.safetensors", "checkpoint", "ckpt-2.data-00000-of-00001"])
def test_a_fifo_does_not_block(data, name):
    (data / "training" / name).unlink(missing_ok=True)
    os.mkfifo(data / "training" / name)
    with pytest.raises(errors.InvalidArgument, match="not a regular file"):
        open_checkpoint(data, "training")
    with pytest.raises(errors.NotFound):
        open_checkpoint(data, f"training/{name}/below")


@pytest.mark.parametrize("path", ["a\0b", "\ud800", "a" * 300, "a/" * 3000, "loop"], ids=range(5))
def test_impossible_paths(data, path):
    (data / "loop").symlink_to("loop")
    with pytest.raises(errors.InvalidArgument):
        open_checkpoint(data, path)


def test_errors_do_not_show_where_the_data_folder_is(data):
    for root in data, data / "gone":
        with pytest.raises(errors.NotFound, match="'absent/model'") as caught:
            open_checkpoint(root, "absent/model")
        assert str(data) not in str(caught.value)


def test_an_oversized_index_is_refused_unread(data):
    os.truncate(data / "dtypes/ckpt.index", 1 << 30)
    with pytest.raises(errors.ResourceExhausted, match="limit"):
        open_checkpoint(data, "dtypes")
