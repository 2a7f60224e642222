"""The guides' files and commands, run as they are printed."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import (
    ROOT,
    get_venv_environment,
    run_python,
)


def read_shell_blocks(page):
    return re.findall(r"(?s)```sh\n(.*?)```", (ROOT / "docs" / page).read_text(encoding="utf-8"))


def run_guide(page):
    """Write the page's titled files, and run its shell blocks."""
    text = (ROOT / "docs" / page).read_text(encoding="utf-8")
    for name, code in re.findall(r'(?s)```python title="(.+?)"\n(.*?)```', text):
        Path(name).write_text(code)
    for commands in read_shell_blocks(page):
        subprocess.run(["bash", "-ec", commands], check=True, env=get_venv_environment())


@pytest.mark.needs("onnxruntime")
def test_from_an_env_file_to_a_deployed_policy():
    run_guide("own-env.md")
    cold, hot = map(float, run_python("deploy.py").stdout.split())
    assert 1400 < cold <= 2000 and 0 <= hot < 400 and Path("success.png").exists()
    for pattern in "*__sac_continuous_action__*", "*__tuned__*":
        [summary] = Path("runs").glob(f"{pattern}/summary.json")
        assert json.loads(summary.read_text())["success_rate"] >= 0.9


def test_tuning_with_optuna():
    run_guide("tuning.md")
    assert "'learning_rate'" in run_python("tune.py").stdout.splitlines()[-1]
    assert len(list(Path("runs").glob("*trial*"))) == 4 > len(list(Path("runs").glob("*trial*/summary.json"))) > 0


@pytest.mark.slow
@pytest.mark.needs("dm_control")
def test_cleanrl_benchmark_commands_run():
    shutil.copytree(ROOT / "cleanrl", "cleanrl")
    run_guide("from-cleanrl.md")
    assert len(list(Path("runs").rglob("summary.json"))) == 7 + 5 * 6 == len(list(Path("wandb").glob("offline-run-*")))


@pytest.mark.slow
@pytest.mark.skipif(sys.version_info >= (3, 15), reason="these suites have no build for Python 3.15")
@pytest.mark.parametrize("block_index", [0, 1])
def test_suite_installs_trains_and_evaluates_in_a_fresh_venv(block_index, tmp_path, capfd):
    shutil.copytree(ROOT / "cleanrl", "cleanrl")
    for name in "pyproject.toml", "README.md":
        shutil.copy(ROOT / name, name)
    subprocess.run([sys.executable, "-m", "venv", "venv"], check=True)
    commands = read_shell_blocks("suites.md")[block_index]
    environment = os.environ | {"PATH": f"{tmp_path / 'venv/bin'}{os.pathsep}{os.environ['PATH']}"}
    subprocess.run(["bash", "-ec", commands], check=True, env=environment)
    output = capfd.readouterr().out
    assert output.count(": mean return") == 2 and output.count(", success rate") == (2 if block_index == 0 else 0)
    shutil.rmtree("venv")  # several gigabytes, which pytest would keep
