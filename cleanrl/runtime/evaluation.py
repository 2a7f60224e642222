"""Evaluation episodes and video recording, for the scripts and the tools."""

import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from cleanrl.runtime.envs import require_finite_step
from cleanrl.runtime.episode_info import SUCCESS_TAG
from cleanrl.runtime.errors import DivergenceError, EnvError, require_extra, translate_errors
from cleanrl.runtime.generators import preserve_global_generators
from cleanrl.runtime.vector_envs import EvaluationEnv

type SelectAction = Callable[[np.ndarray], np.ndarray]  # from a batch of flat raw observations to flat env actions
EVALUATION_STEP_LIMIT = 200_000  # for an env without a TimeLimit
MAX_FRAMES_PER_SECOND = 50  # players slow down a faster gif
# One palette per frame: a palette for the whole video would make ffmpeg buffer every frame.
GIF_FILTER = "split[a][b];[a]palettegen=stats_mode=single[p];[b][p]paletteuse=new=1:dither=none"


@dataclass
class Evaluation:
    returns: list[float] = field(default_factory=list)
    lengths: list[int] = field(default_factory=list)
    episode_scalars: list[dict[str, float]] = field(default_factory=list)  # from `info`, by their tags
    truncated: bool = False  # the last episode reached EVALUATION_STEP_LIMIT, which ended the evaluation

    @property
    def success_rate(self) -> float | None:
        """None for an env that reports no success. If it does in any episode, the others count as failures."""
        successes = [scalars[SUCCESS_TAG] for scalars in self.episode_scalars if SUCCESS_TAG in scalars]
        return sum(successes) / len(self.returns) if successes else None

    def get_info_means(self) -> dict[str, float]:
        """The mean over the episodes of each key of --log-info."""
        tags = sorted({tag for scalars in self.episode_scalars for tag in scalars} - {SUCCESS_TAG})
        return {
            tag.removeprefix("info/"): float(np.mean([item[tag] for item in self.episode_scalars if tag in item]))
            for tag in tags
        }

    def describe_episodes(self) -> str:
        text = f"{len(self.returns)} episode{'s' * (len(self.returns) > 1)}"
        return text + (f", truncated at the limit of {self.lengths[-1]} steps" if self.truncated else "")


def run_episode(env: EvaluationEnv, select_action: SelectAction, seed: int) -> Iterator[tuple[float, bool]]:
    """Yield each step's reward, and whether the episode has ended."""
    description = env.get_description()
    step = 0
    try:
        obs = env.reset(seed)
        require_finite_step(obs)
        while step < max(EVALUATION_STEP_LIMIT, description.time_limit or 0):
            step += 1
            action = select_action(obs[None])
            if not np.isfinite(action).all():
                raise DivergenceError(f"evaluation step {step}: the action is not finite")
            obs, reward, terminated, truncated = env.step(description.clip_action(action)[0, ...])
            require_finite_step(obs, reward)
            yield reward, terminated or truncated
            if terminated or truncated:
                return
    except EnvError as error:
        raise EnvError(f"evaluation step {step}: {error}") from None


def evaluate_policy(
    env: EvaluationEnv,
    select_action: SelectAction,
    first_seed: int,
    episode_count: int,
    record_frame: Callable[[], None] | None = None,
) -> Evaluation:
    """Run episodes with consecutive seeds. `record_frame` is called after each step of the first."""
    evaluation = Evaluation()
    with preserve_global_generators():
        for index in range(episode_count):
            rewards = []
            for reward, is_done in run_episode(env, select_action, first_seed + index):
                rewards.append(reward)
                evaluation.truncated = not is_done
                if record_frame is not None and index == 0:
                    record_frame()
            evaluation.returns.append(sum(rewards))
            evaluation.lengths.append(len(rewards))
            evaluation.episode_scalars.append(env.get_episode_scalars())
            if evaluation.truncated:
                break
    return evaluation


def require_rendering(env: EvaluationEnv) -> None:
    """Render one frame, so that a missing library or display is reported before any work is done."""
    with require_extra("video"):
        import imageio_ffmpeg  # noqa: F401
    with preserve_global_generators():
        env.reset(0)
    with translate_errors("cannot render: with no display, set MUJOCO_GL=egl or MUJOCO_GL=osmesa", Exception):
        if env.render().ndim != 3:
            remedy = "its class or factory must accept render_mode"
            raise EnvError(f"cannot record a video: the env renders no rgb_array frames: {remedy}")


@contextmanager
def record_video(env: EvaluationEnv, path: Path) -> Iterator[Callable[[], None]]:
    """Yield a function to call after each step. It streams frames to ffmpeg, so memory use is constant."""
    import imageio_ffmpeg

    steps_per_second = env.get_description().frames_per_second
    stride = math.ceil(steps_per_second / MAX_FRAMES_PER_SECOND - 1e-9)
    options: dict[str, Any] = {"macro_block_size": 2, "quality": 7}
    if path.suffix == ".gif":
        options = {"codec": "gif", "pix_fmt_out": "pal8", "output_params": ["-filter_complex", GIF_FILTER]}
        options |= {"macro_block_size": 1, "quality": None, "ffmpeg_log_level": "error"}
    step_count = 0
    writer = None

    def record_frame() -> None:
        nonlocal step_count, writer
        if step_count % stride == 0:
            frame = np.ascontiguousarray(env.render(), np.uint8)
            if writer is None:
                size = frame.shape[1], frame.shape[0]
                frames = imageio_ffmpeg.write_frames(path, size, fps=steps_per_second / stride, **options)
                writer = stack.enter_context(closing(frames))
                writer.send(None)
            writer.send(frame)
        step_count += 1

    with ExitStack() as stack:
        yield record_frame
