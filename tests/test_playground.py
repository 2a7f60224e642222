"""PPO with the simulator on the device."""

import json
import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import (
    find_differences,
    format_argv,
    get_error_line,
    get_free_address,
    get_only_run,
    read_checkpoint,
    read_scalars,
    resume,
    run_python,
    run_tool,
    run_training,
    select_live_action,
)
from onnx.reference import ReferenceEvaluator

from cleanrl import load_policy
from cleanrl import ppo_playground_jax as script
from cleanrl.runtime import distributed
from cleanrl.runtime.playground import Simulator

SMALL = dict(num_envs=8, num_steps=16, num_minibatches=2, update_epochs=2, total_timesteps=640, hidden_sizes=(8, 8))
SMALL |= dict(env_kwargs={"episode_length": 24}, eval_episodes=2, cuda=False)
TWO_DEVICES = {"JAX_NUM_CPU_DEVICES": "2"}


class ToyState(NamedTuple):
    obs: Any
    reward: Any
    done: Any


class Counter:
    """The observation is the step index, and the reward is 1 less the squared distance of the action from `best`."""

    action_size, time_limit, dt = 1, 3, 0.1

    def __init__(self, terminate_at=-1, nan_at=-1, increment=1, best=None):
        self.terminate_at, self.nan_at, self.increment, self.best = terminate_at, nan_at, increment, best

    def reset(self, key):
        return ToyState(jnp.zeros(1), jnp.zeros(()), jnp.zeros(()))

    def step(self, state, action):
        obs, miss = state.obs + self.increment, 0 if self.best is None else (action[0] - self.best) ** 2
        return ToyState(
            obs, jnp.where(obs[0] == self.nan_at, jnp.nan, 1.0 - miss), jnp.float32(obs[0] == self.terminate_at)
        )

    def as_simulator(self):
        return Simulator(self.reset, self.step, None, self.action_size, self.time_limit, self.dt)


class Drifter(Counter):
    """Starts anywhere and is pushed by its actions, so no two envs see the same."""

    def reset(self, key):
        return super().reset(key)._replace(obs=jax.random.normal(key, (1,)))

    def step(self, state, action):
        return ToyState(state.obs + action, -jnp.square(state.obs[0] + action[0]), state.done)


def train(stop_at=None, **flags):
    return run_training(script, format_argv(**SMALL | flags), stop_at)


@pytest.fixture
def use_toy_env(monkeypatch):
    def patch_simulator(env_class=Counter, **settings):
        monkeypatch.setattr(distributed, "make_simulator", lambda *_: env_class(**settings).as_simulator())

    return patch_simulator


@pytest.mark.parametrize("terminate_at", [-1, 3])
def test_rollout_keeps_the_final_observation_and_clears_the_return(terminate_at):
    env, mesh = Counter(terminate_at), jax.sharding.Mesh(jax.devices("cpu")[:1], ("envs",))
    agent, keys = (
        script.PPO(script.Args(gamma=0.9), 1, -np.ones(1), np.ones(1), mesh),
        jax.random.split(jax.random.PRNGKey(0), (6, 2)),
    )
    _, rollout = script.collect_rollout(
        agent, env, script.begin_episodes(env, keys[0]), None, agent.get_actor_params(), keys, False
    )
    assert np.c_[rollout.obs[:, 0], rollout.next_obs[:, 0]].tolist() == [[0, 1], [1, 2], [2, 3]] * 2
    assert rollout.done[:, 0].tolist() == [False, False, True] * 2
    assert rollout.terminated[:, 0].tolist() == [False, False, terminate_at == 3] * 2
    np.testing.assert_allclose(rollout.episode.discounted_return[:, 0], [1, 1.9, 2.71] * 2, rtol=1e-6)
    assert len(np.unique(rollout.action)) == 12


def test_first_episodes_are_staggered_and_not_logged_when_truncated():
    env, mesh = Counter(), jax.sharding.Mesh(jax.devices("cpu")[:1], ("envs",))
    agent = script.PPO(script.Args(), 1, -np.ones(1), np.ones(1), mesh)
    keys = jax.random.split(jax.random.PRNGKey(0), (4, 3))
    episodes = script.begin_episodes(env, keys[0], stagger=1)
    _, rollout = script.collect_rollout(agent, env, episodes, None, agent.get_actor_params(), keys, False)
    assert rollout.done.T.tolist() == [[0, 0, 1, 0], [0, 1, 0, 0], [1, 0, 0, 1]] and not rollout.terminated.any()
    summary = script.summarize_rollout(rollout)
    assert (summary["episode_count"], summary["return_sum"], summary["length_sum"]) == (2, 6, 6)


@pytest.mark.parametrize(("terminated", "expected"), [(False, [2.42, 1.6]), (True, [0.8, -2])])
def test_gae_by_hand(terminated, expected):
    rollout = SimpleNamespace(terminated=np.array([False, terminated, False]), done=np.array([False, True, False]))
    columns = np.float32([[1, 1, 1e3], [2, 3, 0], [3, 4, 0]])
    advantage = script.estimate_advantages(script.Args(gamma=0.9, gae_lambda=0.5), rollout, *columns)
    np.testing.assert_allclose(advantage[:2], expected, rtol=1e-6)


def test_moments_still_change_after_billions_of_steps():
    # 100,000 batches of 65,536 are 6.5 billion steps. A plain float32 mean would stay at 1000 to the end.
    def add_batch(moments, mean):
        return script.update_moments(moments, mean + jnp.array([[-1.0, 1.0]])), None

    moments, _ = jax.lax.scan(add_batch, script.create_moments(), np.repeat(np.float32([1000, 1001]), 50_000))
    np.testing.assert_allclose(moments.values, [1000.5, 1.25], rtol=1e-4)


def test_moments_over_two_devices_equal_the_pooled_ones():
    program = """
import jax, numpy as np
from cleanrl.ppo_playground_jax import Mesh, NamedSharding, P, update_moments, create_moments
data = np.random.default_rng(0).normal([1e4, 0], 1, (3, 50, 4, 2)).astype("f")
data[:, :, 2:] += 10  # the second device's envs
moments = create_moments(2)
for batch in data:
    batch = jax.device_put(batch, NamedSharding(Mesh(jax.devices("cpu"), ("envs",)), P(None, "envs")))
    assert [shard.data.shape[1] for shard in batch.addressable_shards] == [2, 2]
    moments = jax.jit(update_moments)(moments, batch)
pooled = data.reshape(-1, 2).astype(float)
np.testing.assert_allclose(moments.values, [pooled.mean(0), pooled.var(0)], rtol=1e-5)"""
    result = run_python("-c", program, env=os.environ | TWO_DEVICES)
    assert result.returncode == 0, result.stderr


def test_finds_the_best_action_and_the_value_through_a_time_limit(use_toy_env):
    use_toy_env(increment=0, best=0.4)
    flags = dict(num_envs=64, total_timesteps=100_000, learning_rate=0.02, num_minibatches=8, normalize_reward=False)
    result = train(gamma=0.8, **flags)
    assert load_policy(result.directory).predict([0])[0] == pytest.approx(0.4, abs=0.05)
    assert result.agent.apply_critic(result.agent.state.learner.params["critic"], np.zeros(1)) == pytest.approx(
        5, abs=0.15
    )


@pytest.mark.parametrize(("freeze", "batches"), [(True, 2), (False, 5)])
def test_warm_up_takes_no_updates_and_can_freeze_the_statistics(use_toy_env, freeze, batches):
    use_toy_env()
    result = train(obs_norm_warmup=200, freeze_obs_norm=freeze, eval_frequency=200)
    saved, seen = read_checkpoint(result.directory), np.resize([0, 1, 2], 16 * batches)
    np.testing.assert_allclose(saved["agent/state/obs_moments/values"][:, 0], [seen.mean(), seen.var()], rtol=1e-5)
    assert [x for name, x in saved.items() if name.endswith("/count")] == [3 * 2 * 2]
    np.testing.assert_allclose(
        read_scalars(result.directory)["charts/learning_rate"], [(384, 1e-3), (512, 2e-3 / 3), (640, 1e-3 / 3)]
    )
    assert set(read_scalars(result.directory)["charts/episodic_return"]) == {(128 * i, 3) for i in range(1, 6)}


def test_target_kl_ends_the_epochs(use_toy_env):
    use_toy_env(best=0.4)
    saved = read_checkpoint(train(target_kl=1e-12, update_epochs=4, learning_rate=0.01).directory)
    assert [x for name, x in saved.items() if name.endswith("/count")] == [5 * 2]


@pytest.mark.parametrize("process_id", [0, 1])
def test_absent_peer_is_an_error_and_not_a_hang(process_id):
    flags = dict(num_processes=2, process_id=process_id, coordinator=get_free_address(), connect_timeout=1)
    assert "not all 2 processes reached" in get_error_line(run_python(script.__file__, *format_argv(**SMALL | flags)))


@pytest.mark.slow
def test_resume_is_exact_and_the_tools_take_the_run(capsys):
    uninterrupted, stopped = train(), train(stop_at=200)
    assert not find_differences(uninterrupted.directory, resume(script, stopped.directory).directory)
    capsys.readouterr()
    run_tool("eval", uninterrupted.directory, "--json", "--episodes", 2)
    assert json.loads(capsys.readouterr().out)["mean"] == pytest.approx(uninterrupted.summary["eval_return"], rel=1e-4)
    run_tool("export", uninterrupted.directory)
    run_tool("plot", "runs")
    obs = np.random.default_rng(0).standard_normal((7, 5), np.float32)
    [action] = ReferenceEvaluator("policy.onnx").run(None, {"obs": obs})
    np.testing.assert_allclose(action, select_live_action(uninterrupted, obs), atol=1e-5)


# Each process keeps what it ended with. Gloo would listen on the host's own name, so it is told to use loopback.
PROCESS = """
import functools, signal, sys, numpy as np
from jax._src.lib import _jax
_jax.make_gloo_tcp_collectives = functools.partial(_jax.make_gloo_tcp_collectives, hostname="127.0.0.1")
from cleanrl import ppo_playground_jax as script
from cleanrl.runtime import distributed
if "Drifter" in sys.argv:
    from test_playground import Drifter
    distributed.make_simulator = lambda *_: Drifter().as_simulator()
def on_step(run):
    np.savez(f"process{run.args.process_id}", **run.components["agent"].state_dict())
    if run.args.resume is None and run.args.process_id == 1 and run.envs.global_step == 256:
        signal.raise_signal(signal.SIGTERM)
script.train(script.parse_args(), on_step)"""


@pytest.mark.slow
@pytest.mark.parametrize("env_id", ["Drifter", "CartpoleBalance"])
def test_two_devices_and_two_processes_learn_what_one_device_does(env_id, use_toy_env):
    if env_id == "Drifter":
        use_toy_env(Drifter)

    def run_two_processes(words):
        shared = format_argv(env_id=env_id, num_processes=2, coordinator=get_free_address())
        processes = [
            subprocess.Popen([sys.executable, "-c", PROCESS, *words, *shared, "--process-id", i]) for i in "01"
        ]
        try:
            return [process.wait(300) for process in processes]
        finally:
            [process.kill() for process in processes]

    assert run_two_processes(format_argv(runs_dir="hosts", **SMALL)) == [143, 143], "a signal to one should stop both"
    [directory] = Path("hosts").iterdir()
    assert run_two_processes(["--resume", str(directory)]) == [0, 0]
    assert len(list(directory.glob("events*"))) == 2
    first, second = dict(np.load("process0.npz")), dict(np.load("process1.npz"))
    words = format_argv(runs_dir="devices", env_id=env_id, **SMALL)
    result = run_python("-c", PROCESS, *words, env=os.environ | TWO_DEVICES)
    assert result.returncode == 0, result.stderr
    one, devices = read_checkpoint(train(env_id=env_id).directory), read_checkpoint(next(Path("devices").iterdir()))
    assert "state/obs_moments/values" in first
    for name in first:
        assert first[name].tobytes() == second[name].tobytes(), name
        for other in first[name], devices[f"agent/{name}"]:
            np.testing.assert_allclose(other, one[f"agent/{name}"], rtol=1e-4, atol=1e-5, err_msg=name)


@pytest.mark.slow
def test_balances_the_cartpole():
    assert run_training(script, []).summary["eval_return"] > 950


def test_non_finite_values_in_most_envs_stop_the_run(use_toy_env):
    use_toy_env(nan_at=2)
    with pytest.raises(script.RunError, match="step 128: 64 of 64 episodes ended on a non-finite"):
        train()
    assert np.isfinite(load_policy(get_only_run()).predict([0])[0])


class RarelyDiverging(Drifter):
    def step(self, state, action):
        state = super().step(state, action)
        return state._replace(obs=jnp.where(state.obs > 2.5, jnp.nan, state.obs))


def test_diverged_env_ends_its_episode_and_is_counted(use_toy_env):
    use_toy_env(RarelyDiverging)
    result = train()
    logged = read_scalars(result.directory)
    assert result.summary["global_step"] == 640 and sum(count for _, count in logged["charts/diverged_episodes"]) > 5
    assert all(np.isfinite(points).all() for points in logged.values())


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (dict(env_id="CartpolBalance"), "nearest are CartpoleBalance"),
        (dict(env_kwargs={"colour": 1}), "colour"),
        (dict(env_kwargs={"impl": "warp"}), 'only "impl": "jax" is supported'),
        (dict(total_timesteps=100), "--total-timesteps"),
        (dict(num_minibatches=3), "must divide"),
        (dict(num_processes=2), "--coordinator"),
        (dict(num_envs="1e9", total_timesteps="1e11"), "GB.*--num-envs"),
    ],
)
def test_invalid_flags_are_refused(flags, message):
    with pytest.raises(script.RunError, match=message):
        train(**flags)
    assert not Path("runs").exists()


def test_env_that_fails_to_load_is_one_error():
    with (
        mock.patch("mujoco_playground.registry.load", side_effect=NotImplementedError("no such collision")),
        pytest.raises(script.RunError, match="cannot load LeapCubeReorient .*no such collision"),
    ):
        train(env_id="LeapCubeReorient")


def test_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "mujoco_playground", None)
    with pytest.raises(script.RunError, match="playground extra"):
        train()


def test_envs_must_divide_evenly_over_the_devices():
    result = run_python(script.__file__, *format_argv(**SMALL | dict(num_envs=7)), env=os.environ | TWO_DEVICES)
    assert "multiple of the 2 devices" in get_error_line(result) and not Path("runs").exists()


@pytest.mark.parametrize(
    ("host", "resolved", "expected"),
    [("node0", "127.0.1.1", "[::]:9"), ("node0", "192.0.2.1", "node0:9"), ("127.0.0.1", "127.0.0.1", "127.0.0.1:9")],
)
def test_coordinator_is_reachable_and_slurm_hides_no_device(host, resolved, expected):
    with (
        mock.patch("socket.getaddrinfo", return_value=[(0, 0, 0, "", (resolved, 9))]),
        mock.patch("jax.distributed.initialize") as initialize,
    ):
        distributed.connect_processes(script.Args(coordinator=f"{host}:9", num_processes=2))
    assert initialize.call_args.kwargs["coordinator_bind_address"] == expected
    assert initialize.call_args.kwargs["cluster_detection_method"] == "deactivate"


@pytest.mark.slow
def test_default_sizes_train_on_two_devices():
    environment = os.environ | {"XLA_FLAGS": "--xla_force_host_platform_device_count=2"}
    result = run_python(script.__file__, "--total-timesteps", "6e5", "--no-cuda", env=environment)
    assert result.returncode == 0 and "Evaluation return" in result.stdout, result.stderr
