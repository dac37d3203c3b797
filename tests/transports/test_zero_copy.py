"""Uploads that are sent from the caller's own memory."""

import numpy as np
import pytest

import detours
import outboard
from outboard.wire.window import WINDOW_BYTES
from proxy import Proxy
from servers import LANES

LENGTH = WINDOW_BYTES // 4 * 5 // 4
pytestmark = pytest.mark.parametrize("transport", ["grpc", *LANES])


def test_the_array_may_change_as_soon_as_the_call_returns(server, transport, monkeypatch):
    monkeypatch.setenv("OUTBOARD_TRANSPORT", transport)
    detours.install(monkeypatch.setattr)
    array = np.arange(LENGTH, dtype=np.int32)
    with Proxy(server.address) as proxy, outboard.connect(proxy.address) as s:
        proxy.cut_after(array.nbytes // 2)
        tensor = s.tensor(array)
        array[:] = -1
        proxy.cut()  # what is sent again must not come from the array
        np.testing.assert_array_equal(tensor.numpy(), np.arange(LENGTH, dtype=np.int32))
        assert proxy.cuts == 2


def test_an_interrupted_upload_lets_go_of_its_memory(server, transport):
    code = f"""
        import gc, mmap, signal, jax, numpy as np
        kept = jax.device_put(np.int32(7)).block_until_ready()
        memory = mmap.mmap(-1, {4 * LENGTH})
        print("connected")
        input()
        try:
            signal.signal(signal.SIGALRM, signal.default_int_handler)
            signal.setitimer(signal.ITIMER_REAL, 0.5)
            jax.device_put(np.frombuffer(memory, np.int32), may_alias=False)
        except KeyboardInterrupt:
            pass
        gc.collect()
        memory.close()
        print("unmapped")
        print(kept + 1)
    """
    variables = {"OUTBOARD_TRANSPORT": transport}
    with (
        Proxy(server.address) as proxy,
        server.start(code, OUTBOARD_ADDRESS=proxy.address, **variables) as client,
    ):
        assert client.stdout.readline() == "connected\n"
        proxy.stall()
        print(file=client.stdin, flush=True)
        assert client.stdout.readline() == "unmapped\n"
        proxy.flow()
        assert client.communicate(timeout=60)[0] == "8\n"
        assert client.returncode == 0
