"""Registers jaxlib's sparse kernels on import. `jax.experimental.sparse` would need SciPy."""

from __future__ import annotations

import jax

from outboard_server.xla import private

for _registrations in (private.cpu_sparse_registrations, private.gpu_sparse_registrations):
    for _platform, _targets in _registrations().items():
        for _name, _handler, _version in _targets:
            jax.ffi.register_ffi_target(_name, _handler, platform=_platform, api_version=_version)
