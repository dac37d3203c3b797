"""The op reference is that of today's catalog."""

import runpy
from pathlib import Path


def test_the_reference_is_current():
    script = runpy.run_path(str(Path(__file__).parents[2] / "scripts/op_reference.py"))
    assert script["PAGE"].read_text() == script["render"](), "run scripts/op_reference.py"
