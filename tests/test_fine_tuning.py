"""--init-from: another run's networks and statistics, with new flags, env and optimizers."""

import numpy as np
import pytest
import toy_envs
from agents import get_weights
from helpers import ROOT, find_differences, for_runtime, for_scripts, read_checkpoint, resume, slow_except, train

from cleanrl import load_policy


@slow_except("td3", "sac", "ppo", "td3_jax")
def test_networks_and_statistics_are_loaded_and_the_rest_is_new(script):
    source = train(script, normalize_obs=True)
    bounds = {"low": [0, 0, 0], "high": [4, 4, 4]}
    tuned = train(script, stop_at=0, init_from=source.directory, normalize_obs=True, seed=2, env_kwargs=bounds)
    for name, weight in get_weights(source.agent).items():
        np.testing.assert_array_equal(get_weights(tuned.agent)[name], weight, err_msg=name)
    assert tuned.normalizer.obs_moments.count == 121 and tuned.envs.global_step == 1
    state = read_checkpoint(tuned.directory)
    assert not any(array.any() for key, array in state.items() if "opt_state" in key or "exp_avg" in key)
    assert load_policy(tuned.directory).action_scale.tolist() == [2, 2, 2]


@for_runtime
def test_loaded_policy_collects_the_warm_up_and_the_run_resumes_without_its_source(script):
    source = train(script)
    flags = dict(init_from=source.directory, exploration_noise=0, env_kwargs={"spread": 0}, learning_rate=0.01)
    toy_envs.actions.clear()
    tuned = train(script, **flags)
    np.testing.assert_allclose(toy_envs.actions[:20], load_policy(source.directory).predict(np.zeros((20, 2)))[0], 1e-5)
    assert tuned.agent.update_count == 100 and tuned.agent.actor_optimizer.param_groups[0]["lr"] == 0.01
    stopped = train(script, stop_at=60, **flags)
    source.directory.rename("moved")
    assert not find_differences(tuned.directory, resume(script, stopped.directory).directory)


@for_runtime
def test_feature_that_was_constant_can_have_another_value(script):
    flags = dict(env_id="toy_envs:Tracking-v0", normalize_obs=True)
    source = train(script, env_kwargs={"constant": 3}, **flags).directory
    tuned = train(script, env_kwargs={"constant": 5}, init_from=source, **flags)
    assert tuned.normalizer.normalize_obs(np.array([0, 5]))[1] == 0


@for_scripts("sac")
def test_fixed_temperature_is_the_new_runs(script):
    tuned = train(script, init_from=train(script).directory, autotune=False, alpha=0.5)
    assert tuned.agent.log_alpha.exp().item() == pytest.approx(0.5)


@for_scripts("sac", "ppo_jax")
def test_format_1_run_can_be_fine_tuned(script):
    source = ROOT / "tests/format1" / script.SCRIPT["name"]
    policy = load_policy(source)
    flags = {name: policy.config["args"][name] for name in ("env_id", "env_kwargs", "normalize_obs")}
    tuned = train(
        script, stop_at=0, init_from=source, hidden_sizes=tuple(policy.config["args"]["hidden_sizes"]), **flags
    )
    np.testing.assert_array_equal(load_policy(tuned.directory).layers[0][0], policy.layers[0][0])


@for_runtime
def test_mismatch_is_one_line_that_names_both(script, tmp_path):
    source = train(script, runs_dir="source").directory
    for flags, message in [
        (dict(env_kwargs={"size": 5}), r"has observations \[2\] and actions \[3\], but .* has observations \[5\]"),
        (dict(hidden_sizes=(8, 4)), r"--hidden-sizes is \[8, 4\], but .* has \[8, 8\]"),
        (dict(normalize_obs=True), "--normalize-obs is True, but .* has False"),
        (dict(init_from=source / "policy.safetensors"), "needs a run directory that has a checkpoint"),
        (dict(init_from=ROOT / "tests/format2/sac_continuous_action"), "written by sac_continuous_action.py"),
    ]:
        with pytest.raises(script.RunError, match=message):
            train(script, **dict(init_from=source) | flags)
    assert not (tmp_path / "runs").exists()
