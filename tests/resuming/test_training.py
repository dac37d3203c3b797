"""Training through a link that is cut, stalled and delayed at random gives the very same bits."""

import hashlib
import itertools

import numpy as np
import psutil
import pytest

import outboard
from proxy import Proxy
from servers import Server, eventually

# It takes a step for each line of its input, and prints a digest of all that it has seen.
TRAINING = """
import hashlib, sys, jax, jax.numpy as jnp, numpy as np
from jax.experimental import io_callback

seen, calls, chance = hashlib.sha256(), [], np.random.default_rng(0)

def noise(index, hidden):
    calls.append(int(index))  # a call that is repeated, lost or late changes all later ones
    return np.float32(len(calls) % 7) * 1e-3 * np.asarray(hidden)[::-1]

def loss(params, hidden_noise, x):
    return jnp.mean(((jnp.tanh(x @ params[0]) + hidden_noise) @ params[1] - x) ** 2)

def step(params, index, x):
    hidden = x @ params[0]
    extra = io_callback(noise, jax.typeof(hidden), index, hidden, ordered=True)
    value, slopes = jax.value_and_grad(loss)(params, extra, x)
    return [w - 0.1 * slope for w, slope in zip(params, slopes)], value, hidden @ params[1]

step = jax.jit(step, donate_argnums=0)
params = [jnp.asarray(chance.normal(0, 0.1, shape), "f4") for shape in ((256, 64), (64, 256))]
print("connected")
for index, _ in enumerate(sys.stdin):
    rows = 2400 if index % 5 == 1 else 16  # many chunks each way, callbacks included, or few bytes
    x = jax.device_put(chance.standard_normal((rows, 256), "f4"))
    params, value, output = step(params, index, x)
    for array in (value, output, *params):
        seen.update(np.asarray(array).tobytes())
    assert np.isfinite(value) and calls == list(range(index + 1))
    print(seen.hexdigest())
"""


def train_with_jax(server, address):
    """Yields once it has connected, and then after each step."""
    with server.start(TRAINING, OUTBOARD_ADDRESS=address) as client:
        while True:
            line = client.stdout.readline()
            assert line, "the program has failed"
            yield line
            print(file=client.stdin, flush=True)


def train_with_ops(server, address):
    seen, chance = hashlib.sha256(), np.random.default_rng(0)
    with outboard.connect(address) as s:
        w = s.variable("w", container="resuming", dtype="float32", shape=[256, 256])
        w.assign(s.tensor(np.zeros((256, 256), "f4")))
        try:
            yield "connected"
            for index in itertools.count():
                x = s.pending("float32", [None, 256])
                x.attach(chance.standard_normal((2400 if index % 5 == 1 else 16, 256), "f4"))
                with outboard.GradientTape() as tape:
                    tape.watch(weights := w.read())
                    miss = s.run("Tanh", x @ weights) - x
                    loss = s.run("Mean", miss * miss)
                w.assign_add(tape.gradient(loss, [weights])[0] * -0.5)  # twice would show
                for tensor in (loss, miss, w.read()):
                    seen.update(tensor.numpy().tobytes())
                yield seen.hexdigest()
        finally:
            w.delete()
            s.sync()  # closing a generator, like Ctrl-C, closes the session without one


def compare(server, train, cuts, after_each_step=lambda cuts: None):
    with Proxy(server.address) as proxy:
        run, disturbed = train(server, proxy.address), []
        next(run)
        with proxy.chaos(seed=cuts):
            while proxy.cuts < cuts or len(disturbed) < 7:
                disturbed.append(next(run))
                after_each_step(proxy.cuts)
        run.close()
    run = train(server, server.address)
    assert list(itertools.islice(run, 1, len(disturbed) + 1)) == disturbed
    run.close()
    assert len(set(disturbed)) == len(disturbed)
    print(f"{len(disturbed)} steps, {proxy.cuts} cuts, {proxy.connections} connections")


@pytest.mark.parametrize("train", [train_with_jax, train_with_ops])
def test_a_few_cuts(server, train):
    compare(server, train, cuts=25)


@pytest.mark.slow
@pytest.mark.timeout(1800)
@pytest.mark.parametrize("train", [train_with_jax, train_with_ops])
def test_a_thousand_cuts(tmp_path, train):
    def everyone():
        return [psutil.Process(), *psutil.Process().children(recursive=True)]

    def measure(cuts):
        memory[cuts] = sum(process.memory_info().rss for process in everyone())

    memory = {}
    with Server(tmp_path) as server:
        compare(server, train, cuts=1000, after_each_step=measure)
        eventually(lambda: not server.status().sessions)
        assert server.status().bytes_in_use == 0
        assert "Traceback" not in server.log.read_text()
        eventually(lambda: max(process.num_fds() for process in everyone()) < 100)
        eventually(lambda: max(process.num_threads() for process in everyone()) < 100)
    early = max(size for cuts, size in memory.items() if cuts < 300)
    print(f"{early >> 20} MiB by 300 cuts, and {max(memory.values()) >> 20} MiB by the end")
    assert max(memory.values()) < early + (150 << 20)
