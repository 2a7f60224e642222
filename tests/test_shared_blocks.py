"""The copies between scripts must not drift."""

import runpy
import shutil
from pathlib import Path

from helpers import (
    JAX,
    ROOT,
    TORCH,
    for_scripts,
    run_python,
)

find_drifted_scripts = runpy.run_path(str(ROOT / "scripts/sync_blocks.py"))["find_drifted_scripts"]


def test_no_block_has_drifted():
    assert not find_drifted_scripts(), "edit the block in its source script, then run `python scripts/sync_blocks.py`"


def test_drift_is_found_and_the_command_repairs_it(tmp_path):
    for directory in "cleanrl", "scripts":
        shutil.copytree(ROOT / directory, directory)
    copy = tmp_path / "cleanrl/sac_continuous_action_jax.py"
    original = copy.read_text()
    copy.write_text(original.replace("clip(-10, 10)", "clip(-5, 5)").replace("nn.relu(x)", "nn.elu(x)"))
    assert find_drifted_scripts(copy.parent) == [copy]
    assert run_python("scripts/sync_blocks.py").stdout == f"rewrote {copy.name}\n"
    assert copy.read_text() == original


@for_scripts(*TORCH, *JAX)
def test_core_script_has_at_most_450_lines(script):
    assert len(Path(script.__file__).read_text().splitlines()) <= 450
