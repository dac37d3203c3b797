"""Three tokens fight over a small device, through cuts, and each sees what its model says."""

from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest

from proxy import Proxy
from robustness.driver import QUOTA, Driver

LONG = [pytest.param(seed, 1500, marks=pytest.mark.slow) for seed in range(1, 9)]


@pytest.mark.parametrize(("seed", "steps"), [(0, 500), *LONG])
@pytest.mark.timeout(600)
def test_generated_commands_agree_with_the_model(cramped, seed, steps):
    tokens = [f"model-{seed}-{index}" for index in range(3)]

    def drive(index, token):
        address = cramped.token(token, memory=QUOTA)
        with Proxy(address) as proxy, proxy.chaos(seed, most_bytes=16 << 20):
            driver = Driver(cramped, token, address, proxy.address, 3 * seed + index)
            driver.run(steps)
        return driver.counts + Counter(cuts=proxy.cuts)

    with ThreadPoolExecutor() as pool:
        try:
            counts = sum(pool.map(drive, range(3), tokens), Counter())
        finally:
            for token in tokens:  # which also frees a driver that hangs
                cramped.revoke(token)
    print(dict(counts))
    assert all(counts[each] for each in ("values", "errors", "refusals", "donations", "cuts"))
