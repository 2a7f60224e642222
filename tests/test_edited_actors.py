"""An actor that is not a plain MLP works in the tools, through the script that the user names."""

from pathlib import Path

import numpy as np
import pytest
from helpers import find_differences, load_script, resume, run_eval, run_tool, select_live_action, train

from cleanrl import UsageError, load_policy
from cleanrl.runtime.script_policy import import_script

RESIDUAL = """class Residual(nn.Module):
    def __init__(self, size):
        super().__init__()
        self.block = nn.Sequential(nn.LayerNorm(size), nn.Linear(size, size), nn.ELU())

    def forward(self, x):
        return x + self.block(x)


def make_mlp("""
EDITS = {
    "td3": [("layers.append(nn.ReLU())", "layers += [nn.LayerNorm(hidden_size), nn.ReLU()]")],
    "sac": [("def make_mlp(", RESIDUAL), ("layers.append(nn.ReLU())", "layers.append(Residual(hidden_size))")],
    "ppo": [("nn.Tanh()", "nn.ELU()")],
    "td3_jax": [("x = nn.relu(x)", "x = x + nn.elu(nn.LayerNorm()(x))")],
    "ppo_jax": [("nn.Dense(hidden_size, ", "nn.Dense(hidden_size, use_bias=False, ")],
}
OBS = np.random.default_rng(0).normal(size=(7, 2))


@pytest.mark.parametrize("name", ["td3", "sac", "ppo", "ppo_jax", pytest.param("td3_jax", marks=pytest.mark.slow)])
def test_eval_video_and_best_policy_work(edit_script, name, capsys):
    script = edit_script(name, *EDITS[name])
    flags = dict(normalize_obs=True) | (dict(overlap=True, learning_rate=0.01) if "td3" in name else {})
    result = resume(script, train(script, stop_at=60, **flags).directory)
    assert "pass --script" in capsys.readouterr().out
    assert not find_differences(result.directory, train(script, **flags).directory)
    policy = load_policy(result.directory, script=script.__file__)
    np.testing.assert_allclose(policy.predict(OBS)[0], select_live_action(result, OBS), atol=1e-6)
    assert policy.predict(OBS[0])[0].shape == (3,)
    report = run_eval(capsys, result.directory, "--script", script.__file__, "--episodes", 2)
    assert report["mean"] == pytest.approx(result.summary["eval_return"])
    run_tool("video", result.directory / "best_policy.safetensors", "--script", script.__file__)
    assert (result.directory / "video.mp4").stat().st_size > 500


@pytest.mark.needs("onnxruntime")
@pytest.mark.parametrize("name", ["sac", *(pytest.param(name, marks=pytest.mark.slow) for name in ("td3", "ppo"))])
def test_torch_actor_is_exported(edit_script, name):
    import onnxruntime

    script = edit_script(name, *EDITS[name])
    result = train(script, normalize_obs=True)
    run_tool("export", result.directory, "--script", script.__file__)
    session = onnxruntime.InferenceSession("policy.onnx")
    for obs in OBS, OBS[:1]:
        np.testing.assert_allclose(
            session.run(None, {"obs": np.float32(obs)})[0], select_live_action(result, obs), atol=1e-5
        )


@pytest.mark.slow
def test_export_refuses_an_edit_that_it_cannot_trace(edit_script):
    script = edit_script("td3", ("clip(-10, 10)", "clip(-1, 1)"))
    with pytest.raises(SystemExit, match="the export would act differently"):
        run_tool("export", train(script, normalize_obs=True).directory, "--script", script.__file__)
    assert not Path("policy.onnx").exists()


def test_edited_bundle_is_accepted_as_the_script(capsys):
    run_tool("bundle", "ppo_continuous_action", "--output", "bundled.py")
    Path("edited.py").write_text(Path("bundled.py").read_text().replace("nn.Tanh()", "nn.ELU()"))
    result = train(import_script(Path("edited.py")))
    report = run_eval(capsys, result.directory, "--script", "edited.py", "--episodes", 2)
    assert report["mean"] == pytest.approx(result.summary["eval_return"])


def test_missing_or_wrong_script_is_one_error(edit_script):
    directory = train(edit_script("ppo", *EDITS["ppo"]), learning_rate=0.01).directory
    with pytest.raises(SystemExit, match="has an edited actor: pass --script"):
        run_tool("eval", directory)
    for path, message in [
        (load_script("ppo").__file__, "does not reproduce the policy's actions"),
        (load_script("td3").__file__, "is not this run's script"),
        (edit_script("ppo", ("nn.Tanh()]", "nn.PReLU()]")).__file__, "has no agent/actor/net.1.weight"),
        (next(directory.glob("source-*")), "there is no Python file"),
    ]:
        with pytest.raises(UsageError, match=message):
            load_policy(directory, script=path)


def test_resume_with_another_activation_reports_the_edit_and_keeps_both_sources(edit_script, capsys):
    script = load_script("ppo")
    directory = train(script, stop_at=60).directory
    edited = edit_script("ppo", *EDITS["ppo"])
    resume(edited, directory)
    assert "The script's source has changed since" in capsys.readouterr().out
    assert load_policy(directory, script=edited.__file__).config["global_step"] == 120
    sources = [path.read_text() for path in sorted(directory.glob("source-*"))]
    assert sources == [Path(module.__file__).read_text() for module in (script, edited)]
