"""The settings that only the process that owns the devices reads, and only as it starts."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

_VARIABLE = re.compile(
    r"XLA_FLAGS|LIBTPU_INIT_ARGS|PJRT_NPROC|XLA_(PYTHON_)?CLIENT_\w+|NCCL_(?!VERSION)\w+"
    r"|(CUDA|HIP|ROCR|TPU)_VISIBLE_(DEVICES|CHIPS)|NVIDIA_TF32_OVERRIDE"
    r"|CUDA_(LAUNCH_BLOCKING|DEVICE_ORDER|DEVICE_MAX_CONNECTIONS)"
)
_DEVICE_COUNT = re.compile(r"""--xla_force_host_platform_device_count=["']?([0-9]+)["']?""")
_ADDED_BY_JAX = " --xla_tpu_use_enhanced_launch_barrier=true"  # at import, on a TPU machine


@dataclass(frozen=True)
class RuntimeSettings:
    variables: dict[str, str]
    """From the environment. XLA_FLAGS lacks the device count."""
    cpu_devices: int | None

    def applied_to(self, environment: Mapping[str, str]) -> dict[str, str]:
        others = {name: text for name, text in environment.items() if not _VARIABLE.fullmatch(name)}
        return others | self.variables


def read(environment: Mapping[str, str], jax_options: Mapping[str, object]) -> RuntimeSettings:
    variables = {name: text for name, text in environment.items() if _VARIABLE.fullmatch(name)}
    flags = _flags_in(variables.pop("XLA_FLAGS", "").strip())
    tpu_flags = variables.pop("LIBTPU_INIT_ARGS", "").replace(_ADDED_BY_JAX, "")
    rest = {"XLA_FLAGS": _DEVICE_COUNT.sub("", flags), "LIBTPU_INIT_ARGS": tpu_flags}
    variables |= {name: text.strip() for name, text in rest.items() if text.strip()}
    # As in JAX, its option wins over the flag, and the last flag over earlier ones.
    option = jax_options.get("jax_num_cpu_devices", environment.get("JAX_NUM_CPU_DEVICES", ""))
    counts = [text for text in (*_DEVICE_COUNT.findall(flags), str(option)) if text.isdecimal()]
    return RuntimeSettings(variables, int(counts[-1]) or None if counts else None)


def _flags_in(text: str) -> str:
    if text and not text.startswith("-"):  # XLA takes it for a file of flags
        with contextlib.suppress(OSError):
            return Path(text).read_text(errors="replace")
    return text
