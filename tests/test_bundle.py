"""`cleanrl bundle`."""

import ast
import re
import shutil
import sys
import tomllib
from collections import Counter
from importlib.metadata import packages_distributions
from pathlib import Path

import pytest
import toy_envs
from helpers import (
    ALL,
    ROOT,
    find_differences,
    format_argv,
    get_only_run,
    is_jax,
    load_script,
    make_short_argv,
    resume,
    run_python,
    run_tool,
    run_training,
    slow_except,
)

from cleanrl.tools.bundle import list_definitions, list_imports

PLAYGROUND_FLAGS = dict(num_envs=4, num_steps=8, num_minibatches=2, update_epochs=2, total_timesteps=64, cuda=False)
PLAYGROUND_FLAGS |= dict(hidden_sizes=(6, 6), env_kwargs={"episode_length": 24}, eval_episodes=1)


def run_without_project(path, argv, other_frameworks):
    """Run a file in a process, and workers, in which the project and the other framework cannot be imported."""
    Path("blocked").mkdir()
    for name in "cleanrl", *other_frameworks:
        Path(f"blocked/{name}.py").write_text(f"raise ModuleNotFoundError('{name} is not installed')")
    program = f"import runpy, sys; sys.path.insert(0, 'blocked'); runpy.run_path({path!r}, run_name='__main__')"
    result = run_python("-I", "-c", program, *argv)
    assert result.returncode == 0, result.stderr
    return result


def read_dependencies(text):
    header = tomllib.loads(re.sub(r"(?m)^# ?", "", text.split("# /// script\n")[1].split("# ///")[0]))
    return {re.match(r"[\w-]+", requirement)[0] for requirement in header["dependencies"]}


@slow_except("td3", "sac", "ppo", "td3_jax", "ppo_jax", among=[*ALL, "playground"])
def test_bundle_runs_alone_and_trains_as_the_script_does(script):
    name = script.SCRIPT["name"]
    run_tool("bundle", script.__file__, "--output", f"bundle/{name}.py")
    shutil.copy(toy_envs.__file__, "my_module.py")
    is_playground = "simulator" in script.SCRIPT
    argv = format_argv(**PLAYGROUND_FLAGS) if is_playground else make_short_argv(script, total_timesteps="1.2e2")
    bundle_flags = [] if is_playground else ["--env-id", "my_module:Target-v0", "--async-envs"]
    other_frameworks = ["torch"] if is_jax(script) else ["jax", "flax", "optax"]
    result = run_without_project(f"bundle/{name}.py", [*argv, *bundle_flags], other_frameworks)
    directory = get_only_run()
    assert is_playground or result.stderr == ""
    assert re.fullmatch(rf"(my_module-Target-v0|CartpoleBalance)__{name}__1__\d{{10}}", directory.name)
    assert "Evaluation return" in result.stdout and str(directory / "policy.safetensors") in result.stdout
    assert not find_differences(directory, run_training(script, argv).directory)

    text = Path(f"bundle/{name}.py").read_text()
    dependencies = read_dependencies(text)
    imported = set(re.findall(r"(?m)^(?:from|import) (\w+)", text)) - sys.stdlib_module_names
    distributions = packages_distributions()
    assert all(dependencies.intersection(distributions[package]) for package in imported)
    assert not dependencies & {"cleanrl-continuous", *other_frameworks}
    assert ("playground" in dependencies) == is_playground


def test_edited_script_keeps_its_own_names_and_dependencies():
    script = load_script("td3")
    text = Path(script.__file__).read_text().replace("import Adam, FastSequential", "import FastSequential as Layers")
    additions = "from torch.optim import Adam\nfrom time import time\nimport scipy\nrequire = evaluate_policy = None\n"
    text = text.replace("FastSequential(", "Layers(").replace("__all__", additions + "__all__")
    text = text.replace(
        "        envs = run.envs\n", "        envs = run.envs\n        print(Adam.__module__, time() > 0)\n"
    )
    Path("mine.py").write_text('# /// script\n# dependencies = ["pandas"]\n# ///\n' + text)
    run_tool("bundle", "mine.py", "--output", "single.py")
    assert {"scipy", "pandas", "torch"} <= read_dependencies(Path("single.py").read_text())
    result = run_without_project("single.py", make_short_argv(script, env_id="Pendulum-v1"), ["jax"])
    assert result.stdout.startswith("torch.optim.adam True\n")
    assert resume(script, get_only_run(), total_timesteps=140).summary["global_step"] == 140


@pytest.mark.parametrize("excluded", ["torch_", "jax_|playground|distributed"])
def test_runtime_modules_can_share_one_namespace(excluded):
    paths = [path for path in (ROOT / "cleanrl/runtime").glob("*.py") if not re.match(excluded, path.name)]
    nodes = [node for path in paths for node in ast.parse(path.read_text()).body]
    imports = {(item.bound_name, item.target) for node in nodes for item in list_imports(node) if not item.is_internal}
    names = Counter([name for node in nodes for name in list_definitions(node)] + [name for name, _ in imports])
    assert [name for name, count in names.items() if count > 1] == []


@pytest.mark.parametrize(
    ("source", "output", "message"),
    [
        ("from cleanrl.runtime.run import Run", "mine.py", "would overwrite the script"),
        ("def (", "out.py", "cannot read mine.py as Python"),
        ("print(1)", "out.py", "needs no bundling"),
        ("import cleanrl.runtime.run", "out.py", "write `from cleanrl.runtime.run import NAME`"),
        ("from cleanrl.td3_continuous_action import TD3", "out.py", "cannot bundle an import of cleanrl.td3"),
    ],
)
def test_invalid_input_is_refused(source, output, message):
    Path("mine.py").write_text(source)
    with pytest.raises(SystemExit, match=f"^error: .*{message}"):
        run_tool("bundle", "mine.py", "--output", output)
    assert [path.read_text() for path in Path().iterdir()] == [source]
