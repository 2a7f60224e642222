"""Released runs open and resume. Those of format 1 then repeat the updates that their own scripts made.

Each fixture is a stopped run. expected.json has its policy's actions, and those after the same scripts resumed it to
the end. Where there is a final.safetensors, it is the checkpoint at that end.
"""

import importlib
import json
import shutil
from unittest import mock

import jax
import numpy as np
import pytest
import torch
from helpers import ROOT, get_algorithm, is_jax, read_checkpoint, read_scalars, resume, run_tool

from cleanrl import load_policy
from cleanrl.runtime.files import ArrayFile
from cleanrl.runtime.migration import migrate_format_1
from cleanrl.tools._experiments import ADDED_FLAG_DEFAULTS, INCIDENTAL_FLAGS

FIXTURES = sorted((ROOT / "tests/format1").iterdir())
for_fixtures = pytest.mark.parametrize("source", FIXTURES, ids=lambda path: path.name)


def load_fixture_script(source):
    return importlib.import_module("cleanrl." + source.name.removesuffix("-options"))


def use_format_1_randomness(script, monkeypatch):
    """Those scripts drew replay indices and update noise from the run's NumPy generator."""
    algorithm = get_algorithm(script)
    if algorithm == "d4pg":
        monkeypatch.setattr(script, "PRIORITY_BETA_RANGE", (0.4, 0.4))
    if algorithm in ("ppo", "d4pg"):
        return
    draws = {}

    def read_draw(name, key, shape, dtype):
        return jax.pure_callback(lambda _: draws[name], jax.ShapeDtypeStruct(shape, dtype), jax.random.key_data(key))

    class RecordedRun(script.Run):
        def create_envs(self):
            draws["rng"] = self.rng
            return super().create_envs()

    class InjectingUpdate(script.DeviceUpdate):
        def __call__(self, *inputs):
            shape = self.args.policy_frequency, self.args.batch_size
            draws["indices"] = draws["rng"].integers(len(self.replay_buffer), size=shape).astype(np.int32)
            noise_shape = {"ddpg": (0, 1, 1), "td3": (*shape, 3), "sac": (2, *shape, 3)}[algorithm]
            draws["noise"] = draws["rng"].standard_normal(noise_shape, np.float32)
            with pytest.MonkeyPatch.context() as patch:
                if is_jax(script):
                    patch.setattr(jax.random, "randint", lambda key, *_: read_draw("indices", key, shape, np.int32))
                    patch.setattr(jax.random, "normal", lambda key, size: read_draw("noise", key, size, np.float32))
                else:
                    patch.setattr(torch, "randint", mock.Mock(side_effect=list(torch.tensor(draws["indices"]))))
                    noise = list(torch.tensor(draws["noise"]).flatten(0, -3))
                    patch.setattr(torch, "randn_like", mock.Mock(side_effect=noise))
                return jax.block_until_ready(super().__call__(*inputs))

    def sample_last_obs(replay_buffer, rng, count):
        return replay_buffer.read(draws["indices"][-1])[:, :2]

    monkeypatch.setattr(script, "Run", RecordedRun)
    monkeypatch.setattr(script, "DeviceUpdate", InjectingUpdate)
    monkeypatch.setattr(script.ReplayBuffer, "sample_obs", sample_last_obs)


@for_fixtures
def test_policy_predicts_the_same_actions(source):
    expected = json.loads((source / "expected.json").read_text())
    np.testing.assert_allclose(load_policy(source).predict(expected["obs"])[0], expected["action"], rtol=0, atol=1e-6)


@pytest.mark.parametrize(
    "source",
    [pytest.param(path, id=path.name, marks=[pytest.mark.slow] * ("playground" in path.name)) for path in FIXTURES],
)
def test_resume_repeats_the_original_updates(source, monkeypatch, capsys):
    script = load_fixture_script(source)
    use_format_1_randomness(script, monkeypatch)
    expected = json.loads((source / "expected.json").read_text())
    directory = resume(script, shutil.copytree(source, "run")).directory
    assert "not exact" not in capsys.readouterr().out
    np.testing.assert_allclose(load_policy(directory).predict(expected["obs"])[0], expected["final"], atol=1e-4)
    if "losses" in expected:
        logged = read_scalars(directory)
        for tag, point in expected["losses"].items():
            assert logged[tag][-1] == pytest.approx(point, rel=1e-5, abs=1e-5), tag
        state = read_checkpoint(directory)
        for key, array in migrate_format_1(ArrayFile(source / "final.safetensors", ""), state).items():
            if array.dtype != np.uint8 and "history" not in key:
                np.testing.assert_allclose(state[key], array, rtol=1e-5, atol=1e-5, err_msg=key)


@for_fixtures
def test_every_flag_added_since_has_its_former_value_listed(source):
    saved_flags = json.loads((source / "config.json").read_text())["args"]
    flags = vars(load_fixture_script(source).Args())
    assert saved_flags.keys() <= flags.keys()
    added_names = [name for name in flags.keys() - saved_flags.keys() if not INCIDENTAL_FLAGS.fullmatch(name)]
    assert {name: flags[name] for name in added_names}.items() <= ADDED_FLAG_DEFAULTS.items()


def test_tools_read_every_fixture(capsys):
    run_tool("report", ROOT / "tests/format1")
    assert capsys.readouterr().out.count("(unfinished)") == len(FIXTURES)
    run_tool("eval", ROOT / "tests/format1/sac_continuous_action")
    assert "Policy from step 61. The run is unfinished" in capsys.readouterr().err


@pytest.mark.parametrize("source", sorted(ROOT.glob("tests/format[23]/*_action*")), ids=lambda path: path.name)
def test_later_format_opens_and_resumes(source):
    expected = json.loads((source / "expected.json").read_text())
    np.testing.assert_allclose(load_policy(source).predict(expected["obs"])[0], expected["action"], rtol=0, atol=1e-6)
    directory = resume(load_fixture_script(source), shutil.copytree(source, "run")).directory
    np.testing.assert_allclose(load_policy(directory).predict(expected["obs"])[0], expected["final"], atol=1e-4)


def test_format_3_policy_of_an_edited_actor_opens(edit_script):
    source = ROOT / "tests/format3/edited_ppo"
    expected = json.loads((source / "expected.json").read_text())
    policy = load_policy(source, script=edit_script("ppo", ("nn.Tanh()", "nn.ELU()")).__file__)
    np.testing.assert_allclose(policy.predict(expected["obs"])[0], expected["action"], rtol=0, atol=1e-5)
