"""Any number of programs fit in a server, whose memory mappings are limited."""

import sys
from pathlib import Path

import jax
import numpy as np
import pytest

import outboard
from processes import device_process
from remote_jax import using
from servers import REPOSITORY, Server, search_path

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the limit is Linux's")


@pytest.fixture(scope="module")
def tight(tmp_path_factory):
    env = {"PYTHONPATH": search_path(REPOSITORY / "tests")}
    folder = tmp_path_factory.mktemp("tight")
    with Server(folder, "--ffi", "compiler.few_mappings", platform="cpu", env=env) as server:
        yield server


def code_mappings(server):
    lines = Path(f"/proc/{device_process(server).pid}/maps").read_text().splitlines()
    return sum(line.split()[1] == "r-xp" and len(line.split()) == 5 for line in lines)


def adder(first, kernels):
    return jax.jit(lambda leaves: [x + (first + i) for i, x in enumerate(leaves)][:kernels])


def test_programs_in_use_are_unloaded_and_come_back_without_a_compile(tight):
    steps, leaves = [adder(1 + 30 * n, 30) for n in range(8)], [np.zeros(2, "i4")] * 30
    with using(tight), outboard.connect(tight.address) as bystander:
        kept = bystander.tensor([1.0, 2.0])
        for _ in range(2):
            for n, step in enumerate(steps):
                assert [int(x[0]) for x in jax.device_get(step(leaves))] == [
                    *range(1 + 30 * n, 31 + 30 * n)
                ]
                assert (kept + kept).numpy().tolist() == [2, 4]
                assert 30 <= code_mappings(tight) <= 100
        assert tight.status().compilations == len(steps) + 1


def test_a_program_that_could_never_be_loaded_is_refused(tight):
    with using(tight):
        with pytest.raises(jax.errors.JaxRuntimeError, match=r"EXHAUSTED.*101 kernels.*map_count"):
            adder(1000, 101)([np.zeros(2, "i4")] * 101)
        assert int(adder(5, 1)([np.int32(1)])[0]) == 6


@pytest.mark.slow
@pytest.mark.timeout(1800)
def test_the_real_limit(own_server):
    steps, leaves = [adder(1 + 200 * n, 200) for n in range(130)], [np.zeros(2, "i4")] * 200
    with using(own_server):
        for n in [*range(len(steps)), 0]:
            assert np.asarray(steps[n](leaves)[0])[0] == 1 + 200 * n
