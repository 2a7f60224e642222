"""Success rates of SAC with HER beside Stable-Baselines3's, with the same settings: `python benchmark/her.py`.

It needs Gymnasium-Robotics, as docs/suites.md installs it.
"""

from tempfile import TemporaryDirectory
from typing import Any

import gymnasium as gym
import torch
import tyro
from record import RESULTS, save_results
from stable_baselines3 import SAC, HerReplayBuffer
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

from cleanrl import sac_her_continuous_action as her

EVALUATION_COUNT = 4


def train_ours(args: her.Args) -> list[float]:
    success_rates: list[float] = []
    her.train(args, callback=lambda summary: success_rates.append(summary["success_rate"]))
    return success_rates


def evaluate_peer(model: SAC, envs: VecNormalize, args: her.Args) -> float:
    """The same episodes as our evaluation."""
    success_count = 0.0
    with gym.make(args.env_id) as env:
        for seed in range(args.seed, args.seed + args.eval_episodes):
            obs, info = env.reset(seed=seed)
            terminated = truncated = False
            while not (terminated or truncated):
                action, _ = model.predict(envs.normalize_obs(obs), deterministic=True)
                obs, _, terminated, truncated, info = env.step(action)
            success_count += float(info["is_success"])
    return success_count / args.eval_episodes


def train_peer(args: her.Args) -> list[float]:
    envs = VecNormalize(make_vec_env(args.env_id, args.num_envs, seed=args.seed), norm_reward=False)
    shared_names = "gamma", "tau", "batch_size", "buffer_size", "learning_starts", "seed"
    options: dict[str, Any] = {name: getattr(args, name) for name in shared_names}
    options |= dict(learning_rate=args.q_lr, gradient_steps=round(args.updates_per_step * args.num_envs))
    options |= dict(replay_buffer_class=HerReplayBuffer, policy_kwargs={"net_arch": list(args.hidden_sizes)})
    model = SAC("MultiInputPolicy", envs, device="cpu", **options)  # by default, "future" goals with k = 4
    success_rates = []
    for _ in range(EVALUATION_COUNT):
        model.learn(args.eval_frequency, reset_num_timesteps=False)
        success_rates.append(evaluate_peer(model, envs, args))
        print(f"step {model.num_timesteps}: {success_rates[-1]:.0%}", flush=True)
    return success_rates


def main(total_timesteps: int = 240_000) -> None:
    torch.set_num_threads(1)
    rows = []
    for trainer in "ours", "SB3":
        with TemporaryDirectory() as runs_dir:
            flags: dict[str, Any] = dict(env_id="gymnasium_robotics:FetchPush-v4", num_envs=8, updates_per_step=0.25)
            flags |= dict(eval_frequency=total_timesteps // EVALUATION_COUNT, eval_episodes=50)
            args = her.Args(total_timesteps=total_timesteps, runs_dir=runs_dir, cuda=False, **flags)
            success_rates = (train_ours if trainer == "ours" else train_peer)(args)
        row = {
            f"{(index + 1) * args.eval_frequency:,} steps": f"{rate:.0%}" for index, rate in enumerate(success_rates)
        }
        rows.append({"Trainer": trainer} | row)
        save_results(RESULTS / "her.json", "FetchPush", rows)


if __name__ == "__main__":
    tyro.cli(main)
