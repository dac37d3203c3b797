"""The threads that run host callbacks end with their session."""

import pytest


@pytest.mark.parametrize("ending", ["backend.use(None)", "input(session_id + chr(10))"])
def test_callback_threads_end_with_their_session(server, ending):
    code = f"""
        import gc, threading, jax
        from outboard.plugin import backend
        def nested(x):  # which needs a second thread
            return jax.pure_callback(abs, x, x)
        x = jax.numpy.array(-2.0)
        assert jax.jit(lambda x: jax.pure_callback(nested, x, x))(x) == 2
        threads = [each for each in threading.enumerate() if each.name == "outboard-callback"]
        session_id = backend.server.client.stream.welcome.session_id
        del x
        {ending}
        gc.collect()
        for thread in threads:
            thread.join(20)
        print(len(threads) > 1, [thread for thread in threads if thread.is_alive()])
    """
    with server.start(code) as client:
        if "input" in ending:
            server.evict(client.stdout.readline().strip())
        assert client.communicate("\n")[0] == "True []\n"
