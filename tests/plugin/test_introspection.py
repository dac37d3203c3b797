"""What a program can learn about its executables and devices, and keeping executables."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from servers import PLATFORM

pytestmark = pytest.mark.usefixtures("remote")

X = np.ones((64, 64), np.float32)


@pytest.fixture(scope="module")
def compiled(remote):
    def square(x):
        with jax.named_scope("my_scope"):
            return jnp.tanh(x @ x)

    return jax.jit(square).lower(X).compile()


def test_text_and_analyses(compiled):
    assert "my_scope" in compiled.as_text()
    assert "f32[64,64]" in compiled.as_text()
    assert compiled.cost_analysis()["bytes accessed"] >= 2 * X.nbytes
    memory = compiled.memory_analysis()
    assert memory.argument_size_in_bytes == memory.output_size_in_bytes == X.nbytes
    assert compiled.output_formats.layout.major_to_minor == (0, 1)
    assert compiled.input_shardings[0][0].device_set == {jax.devices()[0]}


def test_device_facts():
    device = jax.devices()[0]
    assert {"device", "pinned_host"} <= {memory.kind for memory in device.addressable_memories()}
    held = jax.device_put(np.ones(1 << 20, np.int8)).block_until_ready()
    stats = device.memory_stats()
    assert stats["bytes_limit"] > stats["peak_bytes_in_use"] >= stats["bytes_in_use"] >= held.size
    if PLATFORM != "cpu":
        assert jax.devices("gpu") == jax.devices("cuda") == jax.devices()
        assert float(device.compute_capability) >= 7
        assert device.core_count > 0


def test_a_serialized_executable_holds_the_program_and_is_checked(compiled):
    client, devices = jax.devices()[0].client, jax.devices()[:1]
    data = client.serialize_executable(compiled.runtime_executable())
    assert b"StableHLO" in data
    assert b"\x7fELF" not in data
    loaded = client.deserialize_executable(data, devices)
    np.testing.assert_allclose(loaded.execute([jnp.asarray(X)])[0], np.tanh(X @ X))
    with pytest.raises(jax.errors.JaxRuntimeError, match="damaged"):
        client.deserialize_executable(data[:-9] + bytes([data[-9] ^ 1]) + data[-8:], devices)


def test_machine_code_is_refused():
    cpu = jax.devices("client")[0]
    local = jax.jit(lambda x: x + 1).lower(jax.device_put(X, cpu)).compile().runtime_executable()
    with pytest.raises(jax.errors.JaxRuntimeError, match="never loads machine code"):
        jax.devices()[0].client.deserialize_executable(
            cpu.client.serialize_executable(local), jax.devices()[:1]
        )


def test_jaxs_persistent_compilation_cache(server, tmp_path):
    code = """
        import jax, numpy as np
        hits = []
        jax.monitoring.register_event_listener(lambda name, **_: hits.append("cache_hits" in name))
        x = np.float32(2)
        print(jax.jit(lambda x: x * 21)(x), sum(hits))
    """
    settings = {
        "JAX_COMPILATION_CACHE_DIR": tmp_path,
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": 0,
    }
    assert [server.run(code, **settings) for _ in range(2)] == ["42.0 0\n", "42.0 1\n"]
