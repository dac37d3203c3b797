"""Replacing what others read does not charge them for it."""

import contextlib

import numpy as np
import pytest

import outboard
from robustness.visiting import assert_empty, delete_publications
from servers import Server

MIB = 1 << 20


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    with Server(tmp_path_factory.mktemp("small"), "--device-memory", "40MiB") as server:
        yield server
        delete_publications(server)
        assert_empty(server)


def publish(s, name, value):
    s.publish(name, {"w": s.tensor(np.full(4 * MIB, value, "f4"))}, share=True)


@pytest.mark.parametrize("change", ["replace", "delete"])
def test_a_reader_with_a_small_quota_goes_on(small, change):
    with (
        outboard.connect(small.token(f"writer-{change}", memory=36 * MIB)) as writer,
        outboard.connect(small.token(f"reader-{change}", memory=8 * MIB)) as reader,
    ):
        publish(writer, change, 1)
        w = reader.attach(change)["w"]
        for version in (2, 3) if change == "replace" else ():  # nor is the writer charged
            publish(writer, change, version)
        writer.unpublish(change)
        for _ in range(20):
            assert w[: MIB // 2].numpy()[0] == 1
        assert small.status().bytes_in_use >= 16 * MIB


def test_a_reader_cannot_keep_old_versions_without_end(small):
    with contextlib.ExitStack() as stack:
        writer, reader = (
            stack.enter_context(outboard.connect(small.token(name))) for name in ("w", "r")
        )
        versions = []
        with pytest.raises(outboard.ResourceExhausted, match=r"48.0 MiB .* free the old versions"):
            for version in range(4):
                publish(writer, "model", version)
                versions.append(reader.attach("model")["w"])
        assert [each[0].numpy() for each in versions] == [0, 1, 2]
        versions.clear()
        assert reader.attach("model")["w"][0].numpy() == 3
