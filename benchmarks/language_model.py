"""The distilgpt2 example as a workload, with the real weights or random ones of their shapes."""

from __future__ import annotations

import runpy
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np

_example = runpy.run_path(str(Path(__file__).resolve().parents[1] / "examples/generate_gpt2.py"))
fetch: Callable[[str], Path] = _example["fetch"]

PROMPT = [464, 2106, 286, 262, 17026, 6140]  # "The history of the bicycle begins"
CONFIG = {"n_layer": 6, "n_head": 12, "n_embd": 768, "n_positions": 1024, "vocab_size": 50257}


def _random_params() -> dict[str, Any]:
    rng, width = np.random.default_rng(0), CONFIG["n_embd"]
    shapes: dict[str, tuple[int, ...]] = {"ln_f": (width,)}
    for index in range(CONFIG["n_layer"]):
        shapes |= {
            f"h.{index}.ln_1": (width,),
            f"h.{index}.ln_2": (width,),
            f"h.{index}.attn.c_attn": (width, 3 * width),
            f"h.{index}.attn.c_proj": (width, width),
            f"h.{index}.mlp.c_fc": (width, 4 * width),
            f"h.{index}.mlp.c_proj": (4 * width, width),
        }
    arrays = {f"{name}.weight": shape for name, shape in shapes.items()}
    arrays |= {f"{name}.bias": shape[-1:] for name, shape in shapes.items()}
    arrays["wte.weight"] = CONFIG["vocab_size"], width
    arrays["wpe.weight"] = CONFIG["n_positions"], width
    return {
        name: jax.device_put(rng.standard_normal(shape, np.float32) * _scale(name))
        for name, shape in arrays.items()
    }


def _scale(name: str) -> float:
    """Strong position embeddings make the tokens vary, so that they are worth comparing."""
    if name.endswith(".bias"):
        return 0.001
    return 1.0 if "ln_" in name or "wpe" in name else 0.02


def load(folder: Path | None) -> Callable[[int], list[int]]:
    """Put the weights on the default device; return a function that generates so many tokens."""
    params, config = _example["load_model"](folder) if folder else (_random_params(), CONFIG)
    return lambda count: list(_example["generate"](params, config, PROMPT, count))
