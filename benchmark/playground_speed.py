"""Time ppo_playground_jax beside Brax's PPO and the bare simulator: `python benchmark/playground_speed.py`.

Brax gets the same envs, networks, rollout length, minibatches and epochs. Compilation is left out of every figure.
"""

import time
from functools import partial
from statistics import median
from tempfile import TemporaryDirectory
from typing import Any

import jax
import numpy as np
import tyro
from brax.training.agents.ppo import networks, train
from mujoco_playground import registry, wrapper
from record import RESULTS, save_results

from cleanrl import ppo_playground_jax as script
from cleanrl.runtime.playground import make_simulator


def compute_rate(marks: list[tuple[int, float]]) -> int:
    """Median steps per second between (step, time) marks, less the first two spans, which hold compilation."""
    steps, seconds = np.diff(marks, axis=0)[2:].T
    return round(median(steps / seconds))


def time_script(args: script.Args) -> int:
    marks = []
    script.train(args, step_hook=lambda run: marks.append((run.envs.global_step, time.perf_counter())))
    return compute_rate(marks)


def time_brax(args: script.Args, rollouts: int) -> int:
    def replicate(tree: Any, devices: Any) -> Any:  # Brax 0.14 calls this, and JAX 0.10 has dropped it
        sharding = jax.NamedSharding(jax.sharding.Mesh(devices, ("i",)), jax.P("i"))
        return jax.tree.map(lambda x: jax.device_put(np.stack([x] * len(devices)), sharding), tree)

    jax.device_put_replicated = replicate  # type: ignore[assignment]
    marks = []
    env = registry.load(args.env_id, config_overrides={"impl": "jax"})
    sizes = dict(policy_hidden_layer_sizes=args.hidden_sizes, value_hidden_layer_sizes=args.hidden_sizes)
    train.train(
        env,
        args.total_timesteps,
        wrap_env_fn=wrapper.wrap_for_brax_training,
        episode_length=registry.get_default_config(args.env_id).episode_length,
        num_envs=args.num_envs,
        unroll_length=args.num_steps,
        num_minibatches=args.num_minibatches,
        batch_size=args.num_envs // args.num_minibatches,
        num_updates_per_batch=args.update_epochs,
        normalize_observations=True,
        max_grad_norm=args.max_grad_norm,
        network_factory=partial(networks.make_ppo_networks, activation=jax.nn.tanh, **sizes),
        num_evals=rollouts + 1,
        run_evals=False,
        policy_params_fn=lambda step, *_: marks.append((step, time.perf_counter())),
    )
    return compute_rate(marks)


def time_simulator(args: script.Args, rollouts: int) -> int:
    env = make_simulator(args.env_id, args.env_kwargs)
    key = jax.random.PRNGKey(0)
    state = jax.jit(jax.vmap(env.reset))(jax.random.split(key, args.num_envs))
    actions = jax.random.uniform(key, (args.num_steps, args.num_envs, env.action_size), minval=-1)
    rollout = jax.jit(lambda state: jax.lax.scan(lambda s, a: (jax.vmap(env.step)(s, a), None), state, actions)[0])
    marks = []
    for i in range(rollouts):
        state = jax.block_until_ready(rollout(state))
        marks.append((i * args.num_steps * args.num_envs, time.perf_counter()))
    return compute_rate(marks)


def main(env_id: str = "CartpoleBalance", rollouts: int = 10) -> None:
    with TemporaryDirectory() as directory:
        args = script.Args(env_id=env_id, eval_episodes=1, runs_dir=directory)
        args.total_timesteps = rollouts * args.num_steps * args.num_envs
        mine, peer, bare = time_script(args), time_brax(args, rollouts), time_simulator(args, rollouts)
    row = {"Env": env_id, "Steps/s": mine, "Brax": peer, "Ratio": round(mine / peer, 2), "Bare simulator": bare}
    row["Share of it"] = f"{mine / bare:.0%}"
    print(row)
    save_results(RESULTS / "other.json", env_id, [row])


if __name__ == "__main__":
    tyro.cli(main)
