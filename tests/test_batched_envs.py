"""Natively batched envs: true final observations, and no autoreset step anywhere."""

import numpy as np
import pytest
from helpers import for_runtime, for_scripts, get_algorithm, read_scalars, resume, run_eval, slow_except, train

MODES = ["NextStep", "SameStep", "Disabled"]


def train_on_ramps(script, mode="NextStep", stride=1, **flags):
    kwargs = {"mode": mode, "stride": stride}
    return train(script, **dict(env_id="task_envs:Ramps-v0", env_kwargs=kwargs, num_envs=3) | flags)


@for_runtime
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(("n_step", "buffer_size", "stride"), [(1, 1000, 1), (3, 1000, 1), (2, 31, 1), (2, 1000, 0)])
def test_replay_holds_only_real_transitions(script, mode, n_step, buffer_size, stride):
    result = train_on_ramps(script, mode, stride, n_step=n_step, buffer_size=buffer_size, gamma=0.5)
    buffer = result.replay_buffer
    assert buffer.insert_count == result.summary["global_step"]
    buffer.flush()
    complete_numbers = np.arange(buffer.insert_count - len(buffer), buffer.insert_count - 3 * n_step)
    length, step, _, next_length, next_step, reward, discount = buffer.read(complete_numbers % buffer_size).T
    assert (step < length).all() and (next_length == length).all()
    np.testing.assert_array_equal(next_step, np.minimum(step + n_step, length))
    np.testing.assert_array_equal(reward, 2 - 2 * 0.5 ** (next_step - step))
    is_terminal = (next_step == length) & (length % 2 == 0)
    np.testing.assert_array_equal(discount, 0.5 ** (next_step - step) * ~is_terminal)


@slow_except("td3", "ppo", "d4pg_jax")
def test_autoreset_steps_are_not_counted(script):
    flags = dict(prioritized=True) if get_algorithm(script) == "d4pg" else {}
    result = train_on_ramps(script, normalize_obs=True, normalize_reward=True, gamma=0, **flags)
    step_count = result.summary["global_step"]
    lengths = [length for _, length in read_scalars(result.directory)["charts/episodic_length"]]
    assert sum(lengths) + result.envs.episode_lengths.clip(0).sum() == step_count
    assert result.normalizer.obs_moments.count == step_count
    returns = result.normalizer.return_moments
    assert (returns.mean, returns.variance) == (1, 0)  # an autoreset step would add a 0


@for_scripts("ppo")
def test_ppo_batch_and_advantages_skip_autoreset_steps(script, monkeypatch):
    batches = []
    monkeypatch.setattr(script.Critic, "forward", lambda self, obs: 0 * self.net(obs).squeeze(-1))
    monkeypatch.setattr(script, "run_epochs", lambda args, update, batch, *_: batches.append(batch) or {})
    train_on_ramps(script, normalize_obs=False, normalize_reward=False, gamma=0.5, gae_lambda=1)
    obs, *_, advantage = batches[0]
    length, step = obs.T
    assert len(obs) == 11 + 12 + 13 and (step < length).all()  # of 16 steps, with a reset after each 2, 3 and 4
    np.testing.assert_array_equal(advantage[:24], 2 - 2 * 0.5 ** (length - step)[:24])


@for_runtime
@pytest.mark.parametrize("mode", MODES)
def test_final_info_is_logged_and_evaluated(script, mode, capsys):
    result = train_on_ramps(script, mode, log_info="step")
    logged = {tag: np.array(points)[:, 1] for tag, points in read_scalars(result.directory).items()}
    lengths = logged["charts/episodic_length"]
    assert set(lengths) == {2, 3, 4} and (logged["charts/episodic_return"] == lengths).all()
    assert (logged["charts/success_rate"] == (lengths % 2 == 0)).all()
    assert (logged["info/step"] == (lengths + 1) / 2).all()
    report = run_eval(capsys, result.directory)
    assert (report["mean"], report["success_rate"], report["info"]) == (2, 1, {"step": 1.5})
    assert (result.summary["eval_return"], result.summary["success_rate"]) == (2, 1)


@for_runtime
def test_resume_says_that_it_is_not_exact_and_keeps_the_replay(script, capsys):
    stopped = train_on_ramps(script, stop_at=61, n_step=2, eval_frequency=50)
    saved = stopped.replay_buffer.read(np.arange(stopped.envs.global_step))
    resumed = resume(script, stopped.directory, eval_frequency=0)
    assert "not exact" in capsys.readouterr().out
    np.testing.assert_array_equal(resumed.replay_buffer.read(np.arange(len(saved))), saved)


@for_runtime
def test_batched_env_takes_vector_wrappers_only(script):
    wrapper = "gymnasium.wrappers.vector:ClipReward(max_reward=0.25)"
    assert train_on_ramps(script, env_wrappers=wrapper).summary["eval_return"] == 0.5
    with pytest.raises(script.RunError, match="TimeLimit cannot wrap a batched env"):
        train_on_ramps(script, env_wrappers="TimeLimit(3)")


@pytest.mark.slow
@pytest.mark.needs("envpool")
@for_scripts("ppo")
def test_envpool_task_repeats_and_evaluates(script, capsys):
    flags = dict(env_id="envpool:Hopper-v4", num_envs=8, total_timesteps=2000)
    result = train(script, **flags)
    assert result.summary["eval_return"] == train(script, **flags).summary["eval_return"]
    report = run_eval(capsys, result.directory, "--episodes", 2)
    assert report["mean"] == pytest.approx(result.summary["eval_return"], rel=1e-3) and report["std"] > 0
    with pytest.raises(script.RunError, match="EnvPool has no task Hoper-v4"):
        train(script, env_id="envpool:Hoper-v4")
