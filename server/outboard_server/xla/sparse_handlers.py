"""Registers jaxlib's sparse kernels on import. `jax.experimental.sparse` would need SciPy."""

from __future__ import annotations

import jax
from jaxlib import cpu_sparse, gpu_sparse

for _library in (cpu_sparse, gpu_sparse):
    for _platform, _targets in _library.registrations().items():
        for _name, _handler, _version in _targets:
            jax.ffi.register_ffi_target(_name, _handler, platform=_platform, api_version=_version)
