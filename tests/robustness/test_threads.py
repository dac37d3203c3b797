"""JAX programs with several threads each share a device that is too small for them all."""

import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from robustness import threaded_job
from servers import run_command


@pytest.mark.parametrize("steps", [15, pytest.param(400, marks=pytest.mark.slow)])
@pytest.mark.timeout(900)
def test_threads_swap_call_back_and_shard_without_a_hang_or_a_wrong_value(cramped, steps):
    def run(seed):
        address = cramped.token(f"threads-{steps}-{seed}", memory=[None, 4 << 20, 2200 << 10][seed])
        command = (sys.executable, threaded_job.__file__, seed, steps)
        return run_command(*command, timeout=850, OUTBOARD_ADDRESS=address)

    with ThreadPoolExecutor() as pool:
        results = list(pool.map(run, range(3)))
    print([result.stdout for result in results])
    assert not any(result.returncode for result in results), "".join(
        each.stderr for each in results
    )
