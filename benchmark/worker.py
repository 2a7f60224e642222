"""One trainer in its own process, which trains for a timed turn whenever turns.py asks.

Each line on standard input is `SECONDS THREADS`, and its end raises SystemExit. Each answer is a line of JSON.
"""

import importlib
import json
import os
import resource
import sys
import time
from functools import partial
from typing import Any

import numpy as np

WARMUP_STEPS = 256  # random steps before the off-policy trainers learn


class TurnTimer:
    """Called between env steps. It ends a turn only on a multiple of `period`, so that each holds whole updates."""

    def __init__(self, first_update: int, period: int) -> None:
        self.first_update = first_update
        self.period = period
        self.deadline = 0.0
        self.start = time.perf_counter()
        self.start_step = 0
        self.earlier_seconds = 0.0  # of the turns that have ended
        self.answers = os.fdopen(os.dup(1), "w", buffering=1)
        os.dup2(2, 1)  # whatever else is printed goes to standard error

    def read_seconds(self) -> float:
        """The time spent in this process's own turns."""
        return self.earlier_seconds + time.perf_counter() - self.start

    def send_answer(self, step: int, **fields: Any) -> None:
        rate = (step - self.start_step) / (time.perf_counter() - self.start)
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
        print(json.dumps(dict(rate=rate, peak=peak, seconds=self.read_seconds(), **fields)), file=self.answers)

    def __call__(self, step: int) -> None:
        if step >= self.first_update and step % self.period == 0 and time.perf_counter() >= self.deadline:
            self.send_answer(step)
            self.earlier_seconds = self.read_seconds()
            request = sys.stdin.readline().split()
            if not request:
                sys.exit()
            if int(request[1]):
                sys.modules["torch"].set_num_threads(int(request[1]))
            self.start = time.perf_counter()
            self.start_step = step
            self.deadline = self.start + float(request[0])


def fill_replay_buffer(replay_buffer: Any) -> None:
    transitions = np.random.default_rng(0).random((1000, sum(replay_buffer.widths)), np.float32)
    for start in range(0, replay_buffer.capacity, 1000):
        replay_buffer.write(np.arange(start, start + 1000, dtype=np.int32), transitions)
    replay_buffer.insert_count += replay_buffer.capacity


def train_ours(library: str, algorithm: str, flags: dict[str, Any], full: bool, turns: TurnTimer) -> None:
    script: Any = importlib.import_module(f"cleanrl.{algorithm}_continuous_action" + "_jax" * (library == "jax"))

    def on_step(run: Any) -> None:
        if full and run.envs.global_step == run.args.num_envs:
            fill_replay_buffer(run.components["replay_buffer"])
        turns(run.envs.global_step)

    schedule = {} if algorithm == "ppo" else {"learning_starts": WARMUP_STEPS}
    script.train(script.Args(**schedule | flags | {"total_timesteps": 10**9}), step_hook=on_step)


def train_peer(library: str, algorithm: str, flags: dict[str, Any], full: bool, turns: TurnTimer) -> None:
    from stable_baselines3.common import env_util, noise, vec_env

    peer = importlib.import_module("stable_baselines3" if library == "sb3" else library)
    count = flags["num_envs"]
    vec_env_class = vec_env.SubprocVecEnv if flags.get("async_envs") else vec_env.DummyVecEnv
    envs: Any = env_util.make_vec_env(flags["env_id"], count, seed=1, vec_env_cls=vec_env_class)
    if flags.get("normalize_obs", algorithm == "ppo"):
        envs = vec_env.VecNormalize(envs)
    if algorithm == "ppo":
        model = peer.PPO("MlpPolicy", envs, batch_size=64 * count, clip_range_vf=0.2 if library == "sb3" else None)
    else:
        # The peers' DDPG has no policy delay, so their TD3 with one critic is what does the same work as ours.
        options = dict(learning_starts=WARMUP_STEPS, gradient_steps=count, learning_rate=3e-4)
        options |= dict(batch_size=flags.get("batch_size", 256), n_steps=flags.get("n_step", 1))
        networks = dict(net_arch=[256, 256], n_critics=1 if algorithm == "ddpg" else 2)
        ou = flags.get("exploration") == "ou"
        zeros = np.zeros(envs.action_space.shape)
        action_noise = (noise.OrnsteinUhlenbeckActionNoise if ou else noise.NormalActionNoise)(zeros, zeros + 0.1)
        make = peer.SAC if algorithm == "sac" else partial(peer.TD3, action_noise=action_noise)
        model = make("MlpPolicy", envs, policy_kwargs=networks, **options)
        if full:
            buffer = model.replay_buffer
            buffer.full = True
            for array in buffer.observations, buffer.next_observations, buffer.actions, buffer.rewards:
                array[:] = np.random.rand(*array.shape)

    def callback(*_: Any) -> bool:
        turns(model.num_timesteps - count)  # they call this after a step, and before the update that follows it
        return True

    model.learn(10**9, callback)


if __name__ == "__main__":
    job = json.loads(sys.argv[1])
    if job.get("one_core"):
        os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    period = job["flags"]["num_envs"] * (job["flags"].get("num_steps", 2048) if job["algorithm"] == "ppo" else 2)
    turns = TurnTimer(period if job["algorithm"] == "ppo" else WARMUP_STEPS + period, period)
    train = train_ours if job["library"] in ("torch", "jax") else train_peer
    train(job["library"], job["algorithm"], job["flags"], job.get("full", False), turns)
