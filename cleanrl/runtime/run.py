"""The Run: everything around a training loop, from validating flags to the final evaluation."""

import copy
import glob
import inspect
import os
import shlex
import shutil
import signal
import time
import uuid
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from importlib.metadata import version
from pathlib import Path
from types import TracebackType
from typing import Any, NotRequired, Self, SupportsFloat, TypedDict

import numpy as np

from cleanrl.runtime.args import GymnasiumArgs, RunArgs, ScriptInfo
from cleanrl.runtime.batched_envs import BatchedEnvs
from cleanrl.runtime.checkpoint import PolicyWriter, load_checkpoint, open_checkpoint, require_valid_state
from cleanrl.runtime.env_factory import EnvConstructor, EnvFactory
from cleanrl.runtime.episode_info import SUCCESS_TAG
from cleanrl.runtime.errors import DivergenceError, RunError, WriteError, require, require_finite, translate_errors
from cleanrl.runtime.evaluation import Evaluation, evaluate_policy, record_video, require_rendering
from cleanrl.runtime.files import FORMAT_VERSION, write_arrays, write_atomically, write_json
from cleanrl.runtime.generators import GlobalGenerators, preserve_global_generators, seed_global_generators
from cleanrl.runtime.learned_state import initialize_from_run
from cleanrl.runtime.logger import EventWriter, ProgressReporter, print_message, track_with_wandb
from cleanrl.runtime.redaction import find_secrets, redact_flags
from cleanrl.runtime.references import name_env_constructor
from cleanrl.runtime.run_directory import (
    CHECKPOINT_FILE,
    CONFIG_FILE,
    SUMMARY_FILE,
    acquire_lock,
    archive_finished_budget,
    create_run_directory,
    read_resumable_config,
    remove_temporary_files,
    require_same_flags,
    save_source,
)
from cleanrl.runtime.signals import StopRequest, make_signal_exception
from cleanrl.runtime.state import Stateful, save_value
from cleanrl.runtime.vector_envs import GymnasiumEnvs, TrainingEnvs, VectorEnvs

type StepHook = Callable[[Any], None]  # called with the run after each step
type Callback = Callable[[Summary], object]  # called with each evaluation; returning True ends the run
LOG_INTERVAL = 100  # steps
SAVE_INTERVAL = 300  # seconds
BEST_POLICY_EPISODES = 10
# The backends add this metric. It is NaN once any loss has not been finite, so earlier rounds need not be read.
FINITENESS_METRIC = "the loss of an earlier update"


class Summary(TypedDict):
    eval_return: float
    global_step: int
    run_dir: str
    success_rate: NotRequired[float]
    eval_truncated: NotRequired[bool]
    stopped_early: NotRequired[bool]


class BaseRun[EnvsT: TrainingEnvs](Stateful):
    """A context manager that owns the envs, the run directory and the logs, and saves on every exit that it can."""

    state_names = ("rng", "last_logged_step")
    envs: EnvsT
    directory: Path

    def __init__(
        self, args: RunArgs, script: ScriptInfo, step_hook: StepHook | None = None, callback: Callback | None = None
    ) -> None:
        args.validate()
        self.args = args
        self.script = script
        self.step_hook = step_hook
        self.callback = callback
        self.stopping_evaluation: Evaluation | None = None  # the one at which the callback ended the run
        self.reports_success = False
        self.rng = np.random.default_rng(args.seed)
        self.stack = ExitStack()
        self.stop_request = StopRequest()
        self.components: dict[str, Any] = {}
        self.wandb_run: Any = None
        self.latest_metrics: Mapping[str, SupportsFloat] = {}
        self.latest_metrics_step = 0
        self.last_logged_step = 0
        self.unscored_returns: list[float] = []
        self.is_between_steps = False  # no update is in progress, so the components are consistent
        self.is_evaluating = False
        self.saved_step: int | None = None

    @property
    def is_stopped(self) -> bool:
        return self.stopping_evaluation is not None

    def create_envs(self) -> EnvsT:
        raise NotImplementedError

    def __enter__(self) -> Self:
        args = self.args
        self.run_id = (args.track and os.environ.get("WANDB_RUN_ID")) or uuid.uuid4().hex  # a sweep's agent sets it
        if args.resume is not None:
            self.directory = Path(args.resume)
            self.run_id = read_resumable_config(self.directory, self.script)["run_id"]
        with ExitStack() as self.stack:
            if args.resume is not None:
                self.lock_directory()
                self.checkpoint = open_checkpoint(self.directory, self.run_id)
                require_same_flags(args, self.checkpoint.config["args"])
                step = self.checkpoint.config["global_step"]
                is_within_budget = step < args.total_timesteps + self.get_steps_per_iteration()
                require(is_within_budget, f"the run is already at step {step}: raise --total-timesteps")
            seed_global_generators(args.seed)
            self.envs = self.create_envs()
            self.stack = self.stack.pop_all()
        packages = self.script["framework"], "gymnasium", "mujoco", "numpy"
        self.config: dict[str, Any] = {
            "format_version": FORMAT_VERSION,
            "script": self.script,
            "run_id": self.run_id,
            "args": redact_flags(args.to_json()),
            "spaces": self.envs.description.spaces_to_json(),
            "obs_dtype": self.envs.description.obs_dtype,
            "versions": {package: version(package) for package in packages},
        }
        return self

    def __exit__(
        self, error_type: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        with self.stack:
            if error is None:
                return
            if isinstance(error, DivergenceError):
                self.require_finite_losses()  # a non-finite loss is the cause of a non-finite action or weight
            elif self.is_between_steps or self.envs.is_active:
                self.save_before_exit()
            if self.stop_request.signal_number and isinstance(error, Exception) and not isinstance(error, WriteError):
                # The signal also ended the env's own subprocess, so its exception is a consequence.
                raise make_signal_exception(self.stop_request.signal_number) from None
            raise error  # inside `with`, so that W&B sees how the run ended

    def get_steps_per_iteration(self) -> int:
        return self.args.num_envs

    def lock_directory(self) -> None:
        self.stack.callback(acquire_lock(self.directory).release)

    def restore_or_initialize(self, **components: Stateful) -> None:
        """Load `components` from the checkpoint, or start a new run.

        They must include `agent` and `normalizer`. A `policy_normalizer` replaces that in evaluation and in policies.
        """
        for name, component in components.items():
            require(isinstance(component, Stateful), f"{name} must derive from Stateful and list its state_names")
            component.require_declared_state()
            component.save_state(name)  # raises for an unsupported value
        self.components = components | {"envs": self.envs, "run": self, "global_generators": GlobalGenerators()}
        if self.args.capture_video:
            require_rendering(self.envs.evaluation_env)
        if self.args.resume is None:
            self.initialize()
        else:
            self.restore()
        self.open_outputs()
        self.progress = ProgressReporter(self.envs.global_step, self.args.total_timesteps)
        self.stack.callback(lambda: self.progress.close(self.envs.global_step))
        self.stack.enter_context(self.stop_request.handle_signals(self.is_env_active, self.save_before_exit))
        self.previous_step = self.envs.global_step
        self.next_save_time = time.monotonic() + SAVE_INTERVAL
        if self.args.resume is None:
            self.save()

    def initialize(self) -> None:
        self.envs.start_episodes()

    def restore(self) -> None:
        saved_config = self.checkpoint.config
        has_same_spaces = saved_config["spaces"] == self.config["spaces"]
        require(has_same_spaces, f"the env's spaces differ from those in {self.directory}: start a new run")
        load_checkpoint(self.checkpoint, self.components)
        del self.checkpoint
        for package, saved_version in saved_config["versions"].items():
            current_version = self.config["versions"][package]
            if current_version != saved_version:
                print_message(f"{package} changed from {saved_version} to {current_version}: results may differ.")
        with preserve_global_generators():
            is_restored = self.envs.restore_episodes()
        if not is_restored:
            print_message("The unfinished episodes could not be restored, so new ones start: this resume is not exact.")
            self.envs.start_episodes()

    def open_outputs(self) -> None:
        args = self.args
        global_step = self.envs.global_step
        if args.track:  # first, so that a missing login leaves no directory
            self.wandb_run = self.stack.enter_context(track_with_wandb(args, self.run_id, self.config["versions"]))
        if args.resume is None:
            self.directory = create_run_directory(args)
            self.lock_directory()
        if args.track and not os.environ.get("WANDB_NAME"):
            self.wandb_run.name = self.directory.resolve().name
        with translate_errors(f"cannot write to {self.directory}: check the disk", OSError, to_type=WriteError):
            remove_temporary_files(self.directory)
            if global_step < args.total_timesteps:
                archive_finished_budget(self.directory)
            has_secrets = any(find_secrets(args.env_kwargs))
            write_json(self.directory / CONFIG_FILE, self.config | {"args": args.to_json()}, is_private=has_secrets)
            self.save_script_source()
            self.event_writer = EventWriter(self.directory, global_step, self.config["args"])
        self.stack.callback(self.event_writer.close)
        normalizer = self.components.get("policy_normalizer", self.components["normalizer"])
        self.policy_writer = PolicyWriter(self.directory, self.config, self.components["agent"], normalizer)

    def save_script_source(self) -> None:
        source_path = Path(inspect.getfile(type(self.components["agent"]).select_action))
        if source_path.is_file():  # a notebook cell has no file
            earlier_source = save_source(self.directory, source_path, self.envs.global_step)
            if earlier_source is not None:
                print_message(f"The script's source has changed since {earlier_source}: results may differ.")
            if self.wandb_run is not None:
                saved_path = shutil.copy(source_path, self.wandb_run.dir)  # a copy, since the script may be edited
                self.wandb_run.save(glob.escape(saved_path), base_path=self.wandb_run.dir, policy="now")

    def is_env_active(self) -> bool:
        return self.envs.is_active or self.is_evaluating

    def log_scalars(self, step: int, values: Mapping[str, float]) -> None:
        self.event_writer.write_scalars(step, values)
        if self.wandb_run is not None:
            self.wandb_run.log({tag: float(value) for tag, value in values.items()} | {"global_step": step})

    def log_metrics(self, metrics: Mapping[str, SupportsFloat]) -> None:
        """Record an update's scalar metrics. They are read from the device and logged once in LOG_INTERVAL steps."""
        step = self.envs.global_step
        self.latest_metrics = metrics
        self.latest_metrics_step = step
        self.saved_step = None  # TD7 also updates without taking a step
        should_log = step // LOG_INTERVAL > self.last_logged_step // LOG_INTERVAL
        if should_log or FINITENESS_METRIC not in metrics:
            self.require_finite_losses()
        if should_log:
            self.last_logged_step = step
            values = {name if "/" in name else f"losses/{name}": float(value) for name, value in metrics.items()}
            values.pop(f"losses/{FINITENESS_METRIC}", None)
            self.log_scalars(step, values | {"charts/SPS": self.progress.get_steps_per_second(step)})

    def require_finite_losses(self) -> None:
        names = [name for name in self.latest_metrics if name.endswith("loss")]
        names += [FINITENESS_METRIC] if FINITENESS_METRIC in self.latest_metrics else []
        require_finite(self.latest_metrics_step, {name: float(self.latest_metrics[name]) for name in names})

    def log_episodes(self) -> None:
        for episode in self.envs.finished_episodes:
            values = {"charts/episodic_return": episode.episodic_return, "charts/episodic_length": episode.length}
            self.reports_success |= SUCCESS_TAG in episode.scalars
            if self.reports_success:  # some envs set the key only on a success
                values[SUCCESS_TAG] = 0.0
            self.log_scalars(episode.global_step, values | dict(episode.scalars))
            self.progress.recent_returns.append(episode.episodic_return)
            if self.latest_metrics and self.args.save_model and not self.args.eval_frequency:
                self.unscored_returns.append(episode.episodic_return)
        self.envs.finished_episodes.clear()
        if len(self.unscored_returns) >= BEST_POLICY_EPISODES:
            mean_return = float(np.mean(self.unscored_returns))
            self.policy_writer.record_return(mean_return, self.envs.global_step, self.envs.obs)
            self.unscored_returns.clear()

    def has_crossed_multiple(self, period: int) -> bool:
        return period > 0 and self.envs.global_step // period > self.previous_step // period

    def end_step(self) -> None:
        """Call at the end of each iteration of the training loop. Logs episodes, evaluates, saves and stops."""
        if self.step_hook is not None:
            self.is_between_steps = True
            self.step_hook(self)
        self.run_periodic_tasks()

    def run_periodic_tasks(self) -> None:
        self.is_between_steps = True
        if self.envs.finished_episodes:
            self.log_episodes()
        now = time.monotonic()
        if now > self.progress.next_report_time and not self.progress.report(self.envs.global_step):
            self.stop_request.signal_number = signal.SIGPIPE
        if self.envs.global_step < self.args.total_timesteps:
            if self.has_crossed_multiple(self.args.eval_frequency):
                self.evaluate_periodically()
            self.stop_if_requested()
            if now > self.next_save_time or self.has_crossed_multiple(self.args.checkpoint_frequency):
                self.save_periodically()
        self.previous_step = self.envs.global_step
        self.is_between_steps = False

    def get_stop_signal(self) -> int:
        return self.stop_request.signal_number

    def stop_if_requested(self) -> None:
        if self.get_stop_signal():
            self.is_evaluating = False
            self.save()
            raise make_signal_exception(self.get_stop_signal())

    def select_evaluation_action(self, obs: np.ndarray) -> np.ndarray:
        self.stop_if_requested()
        return self.policy_writer.select_env_action(obs)

    def evaluate(self) -> Evaluation:
        """Run the noise-free policy, on the same seeds each time."""
        args = self.args
        step = self.envs.global_step
        env = self.envs.evaluation_env
        video_path = self.directory / f"video-{step}.mp4"
        self.is_evaluating = True
        with ExitStack() as stack:
            record_frame = None
            if args.capture_video:
                record_frame = stack.enter_context(record_video(env, stack.enter_context(write_atomically(video_path))))
            evaluation = evaluate_policy(
                env, self.select_evaluation_action, args.seed, args.eval_episodes, record_frame
            )
        self.is_evaluating = False
        mean_return = float(np.mean(evaluation.returns))
        values = {f"eval/info/{key}": mean for key, mean in evaluation.get_info_means().items()}
        self.reports_success |= evaluation.success_rate is not None
        if self.reports_success:
            values["eval/success_rate"] = evaluation.success_rate or 0.0
        self.log_scalars(step, {"eval/episodic_return": mean_return} | values)
        if args.save_model:
            self.policy_writer.record_return(mean_return, step, self.envs.obs)
        if evaluation.truncated and step < args.total_timesteps:
            print_message(f"Evaluation at step {step}: {evaluation.describe_episodes()}.")
        if args.capture_video and self.wandb_run is not None:
            import wandb

            self.wandb_run.log({"videos": wandb.Video(str(video_path), format="mp4"), "global_step": step})
        return evaluation

    def summarize(self, evaluation: Evaluation) -> Summary:
        mean_return = float(np.mean(evaluation.returns))
        summary = Summary(eval_return=mean_return, global_step=self.envs.global_step, run_dir=str(self.directory))
        if self.reports_success:
            summary["success_rate"] = evaluation.success_rate or 0.0
        if evaluation.truncated:
            summary["eval_truncated"] = True
        if self.is_stopped:
            summary["stopped_early"] = True
        return summary

    def evaluate_periodically(self) -> None:
        evaluation = self.evaluate()
        if self.callback is not None and self.callback(self.summarize(evaluation)):
            self.stopping_evaluation = evaluation

    def save(self) -> None:
        """Write the policy and then the checkpoint, so that the policy is never the older of the two."""
        step = self.envs.global_step
        self.next_save_time = time.monotonic() + SAVE_INTERVAL
        self.require_finite_losses()
        if self.args.save_model and step != self.saved_step:
            state = save_value(self.components, "")
            require_valid_state(state, step)
            self.policy_writer.write_latest(step, self.envs.obs)
            self.policy_writer.write_best()
            write_arrays(self.directory / CHECKPOINT_FILE, state, self.config | {"global_step": step})
            self.saved_step = step

    def save_periodically(self) -> None:
        try:
            self.save()
        except WriteError as error:
            print_message(f"Step {self.envs.global_step}: {error}. Training continues.")

    def save_before_exit(self) -> None:
        """Save the last consistent state, without masking the exception that is ending the run."""
        self.envs.is_active = self.is_evaluating = False  # so that a further signal does not interrupt the save
        with suppress(RunError):
            self.save()
        message = f"Stopped at step {self.envs.global_step}."
        if self.args.save_model:
            if self.saved_step != self.envs.global_step:
                message += " The checkpoint is from an earlier step."
            message += f" Continue with --resume {shlex.quote(str(self.directory))}"
        print_message(message)

    def finish(self) -> Summary:
        """Save, evaluate, and write summary.json, which marks the run as finished."""
        step = self.envs.global_step
        self.is_between_steps = True
        self.save()
        self.progress.close(step)
        evaluation = self.stopping_evaluation or self.evaluate()
        self.policy_writer.write_best()  # the final evaluation can be the best
        summary = self.summarize(evaluation)
        write_json(self.directory / SUMMARY_FILE, dict(summary))
        print_message(f"Evaluation return: {summary['eval_return']:.6g} (mean of {evaluation.describe_episodes()})")
        if "success_rate" in summary:
            print_message(f"Success rate: {summary['success_rate']:.0%}")
        print_message("\n  ".join(["Wrote", *map(str, sorted(self.directory.glob("[!.]*")))]))
        if self.callback is not None and not self.is_stopped:
            self.callback(summary.copy())
        return summary


class Run(BaseRun[GymnasiumEnvs]):
    """A run on Gymnasium envs."""

    args: GymnasiumArgs

    def __init__(
        self,
        args: GymnasiumArgs,
        script: ScriptInfo,
        step_hook: StepHook | None = None,
        env_factory: EnvConstructor | None = None,
        callback: Callback | None = None,
    ) -> None:
        if env_factory is not None:
            require(callable(env_factory), f"env_factory must be a function that returns an env, not {env_factory!r}")
            args.validate()
            args = copy.copy(args)
            args.env_id = name_env_constructor(env_factory)
        super().__init__(args, script, step_hook, callback)
        self.factory = EnvFactory(args.env_id, args.env_kwargs, args.env_wrappers, args.log_info, env_factory)
        self.has_checked_info_keys = False

    def create_envs(self) -> GymnasiumEnvs:
        envs_class = BatchedEnvs if self.factory.is_batched() else VectorEnvs
        return envs_class(self.args, self.factory, self.rng, self.stack)

    def initialize(self) -> None:
        super().initialize()
        if self.args.init_from is not None:
            initialize_from_run(self.args, self.config, self.components)

    def log_episodes(self) -> None:
        if not self.has_checked_info_keys:
            self.has_checked_info_keys = True
            scalars = self.envs.finished_episodes[0].scalars
            for key in self.args.log_info:
                if f"info/{key}" not in scalars:
                    print_message(f"The first episode's info had no key {key!r}: check --log-info.")
        super().log_episodes()
