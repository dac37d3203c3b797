"""Time compiles through this checkout's server and through another's, taking turns.

    python benchmarks/compile_overhead.py OTHER_CHECKOUT [ROUNDS]

Each side has a CPU server with an empty cache, and JAX clients. Every program is new.
"""

import contextlib
import functools
import itertools
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil

CLIENT = """
import sys, time, jax, jax.numpy as jnp, numpy as np

def compiling(function, shape):
    return jax.jit(function).lower(jax.ShapeDtypeStruct(shape, "float32")).compile

def network(layers):
    def loss(x):
        for _ in range(layers):
            x = jax.nn.softmax(jnp.tanh(x @ x.T @ x))
        return x.sum()
    return jax.grad(loss)

def many_kernels(x):
    for index in range(400):
        x = jnp.cumsum(jnp.concatenate([jnp.sin(x), x[:1] + index]))
    return x

def eager(n):
    x = jax.device_put(np.ones((n, 3), "float32"))
    return lambda: jnp.sin(x * 2).reshape(-1)[1:].sum().block_until_ready()

def constant(n):
    table = np.random.default_rng(n).random(1 << 23, "float32")
    return compiling(lambda x: x.sum() * table, (n,))

CASES = {
    "reshape": lambda n: compiling(lambda x: x.reshape(-1, 1), (n,)),
    "add": lambda n: compiling(lambda x: x + 1, (n,)),
    "eager": eager,
    "network": lambda n: compiling(network(8), (n, 16)),
    "constant": constant,
    "large": lambda n: compiling(many_kernels, (n,)),
}
for line in sys.stdin:
    case, n = line.split()
    work = CASES[case](int(n))
    started = time.perf_counter()
    work()
    print(time.perf_counter() - started, flush=True)
"""
REPEATS = {"reshape": 10, "add": 10, "eager": 4, "network": 1, "constant": 1}  # in a round

Client = subprocess.Popen[str]


class Side:
    def __init__(self, server: subprocess.Popen[bytes], clients: list[Client]) -> None:
        self._server = psutil.Process(server.pid)
        self._clients = clients

    def time(self, case: str, number: int, client: int = 0) -> float:
        stdin, stdout = self._clients[client].stdin, self._clients[client].stdout
        assert stdin is not None and stdout is not None
        print(case, number, file=stdin, flush=True)
        return float(stdout.readline())

    def time_beside_large(self, number: int) -> list[float]:
        """Small compiles, for as long as another client's large one takes."""
        with ThreadPoolExecutor() as threads:
            large = threads.submit(self.time, "large", number, client=1)
            numbers = itertools.takewhile(lambda _: not large.done(), itertools.count(number << 16))
            return [self.time("add", each) for each in numbers]

    def cpu_seconds(self) -> float:
        """Of the server and its compile workers, ended ones included."""
        family = [self._server, *self._server.children(recursive=True)]
        return sum(sum(process.cpu_times()[:4]) for process in family)


@contextlib.contextmanager
def start(checkout: Path) -> Iterator[Side]:
    path = os.pathsep.join(str(checkout / part) for part in ("proto", "client", "server"))
    with tempfile.TemporaryDirectory() as state:
        environment = os.environ | {"PYTHONPATH": path, "XDG_STATE_HOME": state}
        address = Path(state) / "address"
        flags = ["--listen", "127.0.0.1:0", "--platform", "cpu", "--address-file", str(address)]
        command = [sys.executable, "-m", "outboard", "serve", *flags]
        with subprocess.Popen(command, env=environment, stderr=subprocess.DEVNULL) as server:
            try:
                while not address.exists():
                    if server.poll() is not None:
                        sys.exit(f"the server of {checkout} did not start")
                    time.sleep(0.01)
                connect = functools.partial(
                    subprocess.Popen,
                    [sys.executable, "-c", CLIENT],
                    env=environment | {"OUTBOARD_ADDRESS": address.read_text()},
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    text=True,
                )
                with connect() as first, connect() as second:
                    yield Side(server, [first, second])
            finally:
                server.terminate()


def main(other: Path, rounds: int) -> None:
    print("| Case | Other, ms | This, ms | Ratio | Ratio of the servers' CPU time |")
    print("|---|---|---|---|---|")
    with start(other) as theirs, start(Path(__file__).resolve().parents[1]) as ours:
        sides = [theirs, ours]
        for case, repeats in REPEATS.items():
            for side in sides:
                side.time(case, 2)
            cpu = [-side.cpu_seconds() for side in sides]
            seconds: dict[Side, list[float]] = {side: [] for side in sides}
            for number in range(3, 3 + rounds * repeats):
                for side in sides[:: 1 if number % 2 else -1]:
                    seconds[side].append(side.time(case, number))
            cpu = [before + side.cpu_seconds() for before, side in zip(cpu, sides, strict=True)]
            old, new = (1000 * statistics.median(seconds[side]) for side in sides)
            print(f"| {case} | {old:.1f} | {new:.1f} | {new / old:.2f} | {cpu[1] / cpu[0]:.2f} |")
        old, new = (1000 * max(side.time_beside_large(4)) for side in sides)
        print(f"| slowest add beside a large compile | {old:.1f} | {new:.1f} | {new / old:.2f} | |")


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]) if sys.argv[2:] else 12)
