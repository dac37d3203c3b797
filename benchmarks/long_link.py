"""Measure plain JAX calls through a proxy that delays them, and print Markdown (Linux)."""

from __future__ import annotations

import argparse
import itertools
import os
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from statistics import median
from time import perf_counter

import jax
import jax.numpy as jnp
import numpy as np

import outboard
from outboard.plugin import backend
from outboard.wire.stream import CommandStream
from peers.servers import outboard_server
from sharing import outboard as command

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from proxy import Proxy

MIB = 1 << 20


def seconds(action: Callable[[], object], rounds: int = 5) -> float:
    times = []
    for _ in range(rounds):
        started = perf_counter()
        action()
        times.append(perf_counter() - started)
    return median(times)


def round_trips(proxy: Proxy, delay: float) -> dict[str, float]:
    """The time that the delay adds to each action, in round trips."""
    increment, x, host = jax.jit(lambda x: x + 1), jnp.zeros(8), np.ones(MIB // 4, np.float32)
    tree_step, tree = (
        jax.jit(lambda xs: [x + 1 for x in xs]),
        [jnp.zeros(8) + i for i in range(100)],
    )
    constants = itertools.count()

    def compile_anew() -> None:
        jax.jit(lambda x, c=next(constants): x + c).lower(x).compile()  # noqa: B008

    def connect() -> None:
        streams.append(CommandStream(proxy.address))

    streams: list[CommandStream] = []
    actions: dict[str, Callable[[], object]] = {
        "100 dispatches": lambda: [increment(x) for _ in range(100)],
        "An upload of 1 MiB": lambda: jax.device_put(host),
        "An op and its fetch": lambda: np.asarray(increment(x)),
        "`device_get` of 100 arrays": lambda: jax.device_get(tree_step(tree)),
        "`block_until_ready` of 100 arrays": lambda: jax.block_until_ready(tree_step(tree)),
        "A compile": compile_anew,
        "Connecting with TLS, after the TCP handshake": connect,
    }
    added = {}
    for name, action in actions.items():
        times = []
        for proxy.delay in (0, delay / 2):
            action()
            np.asarray(increment(x))
            times.append(seconds(action))
        added[name] = (times[1] - times[0]) / delay
    for stream in streams:
        stream.close()
    return added


def transfers(rate: float, mebibytes: int) -> dict[str, float]:
    host = np.ones(mebibytes * MIB // 4, np.float32)
    increment, remote = jax.jit(lambda x: x + 1), jax.device_put(host)
    put = seconds(lambda: jax.device_put(host).block_until_ready(), 3)
    results = jax.block_until_ready([increment(remote) for _ in range(3)])
    get = seconds(lambda: np.asarray(results.pop()), 3)
    return {"put": host.nbytes / put / rate, "get": host.nbytes / get / rate}


def training_seconds(device: jax.Device, steps: int, width: int, depth: int) -> float:
    """It feeds a batch at each step, and fetches its loss at every hundredth."""

    def forward(layers, batch):
        for layer in layers:
            batch = jnp.tanh(batch @ layer)
        return batch

    def loss(layers, batch):
        batch = jax.lax.fori_loop(
            0, depth, lambda _, x: forward(layers, x), batch, unroll=depth == 1
        )
        return jnp.mean(batch * batch)

    def step(layers, batch):
        value, gradients = jax.value_and_grad(loss)(layers, batch)
        return [w - 1e-3 * g for w, g in zip(layers, gradients, strict=True)], value

    step = jax.jit(step, donate_argnums=0)
    layers = jax.device_put([np.eye(width, dtype=np.float32)] * 6, device)
    batch = np.ones((128, width), np.float32)
    layers, value = jax.block_until_ready(step(layers, jax.device_put(batch, device)))
    started = perf_counter()
    for number in range(1, steps + 1):
        layers, value = step(layers, jax.device_put(batch, device))
        if number % 100 == 0:
            float(value)
    return perf_counter() - started


def training(proxy: Proxy, delay: float, uses: str, width: int, depth: int) -> None:
    """The run with no delay shows what the proxy and TLS take of the cores that do the training."""
    local, remote, rounds = jax.devices("client")[0], jax.devices()[0], []
    for _ in range(3):
        times = []
        for device, proxy.delay in (local, 0), (remote, delay / 2), (remote, 0):
            times.append(training_seconds(device, 200, width, depth))
        rounds.append(times)
    step = median(times[0] for times in rounds) / 200
    far, near = (median(times[0] / times[index] for times in rounds) for index in (1, 2))
    title = f"Training on {uses}, at {step * 1e3:.0f} ms a step, of local speed"
    print(f"| {title} | {far:.0%}, and {near:.0%} with no delay |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--round-trip", type=float, default=0.04, help="in seconds")
    parser.add_argument("--gigabits", type=float, default=1, help="a second")
    parser.add_argument("--mebibytes", type=int, default=256, help="of each transfer")
    parser.add_argument("--width", type=int, default=768, help="of the trained layers")
    parser.add_argument("--depth", type=int, default=200, help="of the model that uses one core")
    options = parser.parse_args()
    delay, rate = options.round_trip, options.gigabits * 1e9 / 8
    with tempfile.TemporaryDirectory() as scratch, outboard_server(Path(scratch), "--tls"):
        address = command("token", "create", "far", "--memory=8GiB")
        del os.environ["OUTBOARD_ADDRESS"]
        with Proxy(address) as proxy:
            outboard.use(proxy.address)
            print("| Action | Round trips |\n|---|---|")
            for name, count in round_trips(proxy, delay).items():
                print(f"| {name} | {max(count, 0):.1f} |", flush=True)
            proxy.delay, proxy.rate = delay / 2, rate
            print("\n| Workload | Share |\n|---|---|")
            for name, share in transfers(rate, options.mebibytes).items():
                print(f"| {options.mebibytes} MiB {name}, of the link's rate | {share:.0%} |")
            training(proxy, delay, "both cores", options.width, 1)
            training(proxy, delay, "one core", 32, options.depth)
            backend.server.client.stream.close()


if __name__ == "__main__":
    main()
