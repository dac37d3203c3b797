"""Published arrays that outlive their server."""

import contextlib
import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import ml_dtypes
import numpy as np
import psutil
import pytest
import safetensors
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import outboard
from remote_jax import using
from servers import Server, eventually

MATRIX = np.arange(64, dtype=np.float32).reshape(8, 8)
TREE = {
    "matrix": MATRIX,
    "__metadata__": np.array([1 + 2j], np.complex128),
    "odd": [np.array([1, -3, 7], ml_dtypes.int4), np.array([0.5], ml_dtypes.float4_e2m1fn)],
    "empty": np.zeros((0, 3), np.bool_),
    "step": 7,
}
FORMAT_1 = Path(__file__).with_name("format-1")


def files(folder, pattern="*.safetensors"):
    return sorted((folder / "state/outboard/variables").glob(pattern))


def assert_is_the_tree(attached):
    assert jax.tree.structure(attached) == jax.tree.structure(TREE)
    for actual, expected in zip(jax.tree.leaves(attached), jax.tree.leaves(TREE), strict=True):
        actual = actual.numpy() if isinstance(actual, outboard.Tensor) else actual
        np.testing.assert_array_equal(actual, expected, strict=True)


def test_a_restart_or_a_kill_in_mid_write_loses_nothing(tmp_path):
    with Server(tmp_path, "--cpu-devices", 2, platform="cpu") as server:
        with using(server):
            rows = NamedSharding(jax.make_mesh((2,), ("a",)), P("a"))
            outboard.publish("sharded", jax.device_put(MATRIX, rows), persist=True)
        with contextlib.suppress(outboard.Unavailable), outboard.connect(server.address) as s:
            s.publish("../tree", TREE, persist=True, share=True)
            for name, persist in (("deleted", True), ("demoted", True), ("demoted", False)):
                s.publish(name, MATRIX, persist=persist)
            s.unpublish("deleted")
            s.variable("matrix", container="../tree").assign(MATRIX + 1)
            with pytest.raises(outboard.FailedPrecondition, match="a restart would undo"):
                s.sync()
            large = s.tensor(np.zeros(1 << 20, np.int32))
            with ThreadPoolExecutor(1) as pool:
                pool.submit(s.publish, "../tree", [large] * 2000, persist=True)
                eventually(lambda: files(tmp_path, "*.draft"))
                parent = psutil.Process(server.process.pid)
                for process in (parent, *parent.children()):
                    process.kill()
        assert files(tmp_path, "*.draft")
    with Server(tmp_path) as server, outboard.connect(server.token("reader")) as reader:
        assert not files(tmp_path, "*.draft")
        assert server.status().bytes_in_use == 0
        unloaded = reader.attach("../tree")
        with using(server):  # with fewer devices than before
            np.testing.assert_array_equal(outboard.attach("sharded"), MATRIX)
            for name in ("deleted", "demoted"):
                with pytest.raises(outboard.NotFound):
                    outboard.attach(name)
            outboard.unpublish("../tree")
        assert_is_the_tree(unloaded)
    (path,) = files(tmp_path)
    with safetensors.safe_open(path, "numpy") as file:
        assert file.metadata()["outboard_format"] == "1"
        np.testing.assert_array_equal(file.get_tensor("value#1"), MATRIX[4:])


def test_format_1_opens_and_damage_is_named(tmp_path):
    folder = shutil.copytree(FORMAT_1, tmp_path / "state/outboard/variables")
    by_name = {}
    for path in folder.iterdir():
        with safetensors.safe_open(path, "numpy") as file:
            by_name[file.metadata()["container"]] = path
    by_name["cut"].write_bytes(by_name["cut"].read_bytes()[:-1])
    by_name["flipped"].write_bytes(by_name["flipped"].read_bytes()[:-1] + b"\1")
    version = json.dumps({"outboard_format": "1"})[1:-1].encode()
    by_name["newer"].write_bytes(
        by_name["newer"].read_bytes().replace(version, version[:-2] + b'2"')
    )
    with Server(tmp_path) as server, outboard.connect(server.address) as s:
        assert_is_the_tree(s.attach("tree"))
        for name, cause in {"cut": "is damaged", "flipped": "checksum", "newer": "upgrade"}.items():
            with pytest.raises(outboard.DataLoss, match=cause):
                (s.attach(name) + 1).numpy()
        assert len(files(tmp_path)) == 4
        s.publish("cut", MATRIX, persist=True)
        np.testing.assert_array_equal(s.attach("cut").numpy(), MATRIX)
