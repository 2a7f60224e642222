"""The flags that every script has, their range types, and their validation."""

import ast
import json
import math
import numbers
import os
from dataclasses import asdict, dataclass, field
from typing import Annotated, Any, Literal, NamedTuple, NotRequired, TypedDict, get_origin, get_type_hints

import numpy as np
import tyro

from cleanrl.runtime.errors import require, translate_errors
from cleanrl.runtime.references import parse_wrapper


class ScriptInfo(TypedDict):
    """Identifies a script in its run's files, and tells the policy file's reader how its actor computes."""

    name: str
    framework: Literal["torch", "jax"]
    activation: Literal["relu", "tanh"]
    squash: Literal["tanh", "clip"]
    log_std_range: NotRequired[list[int]]
    simulator: NotRequired[Literal["playground"]]


class Range(NamedTuple):
    """The closed interval that a numeric flag must lie in."""

    low: float
    high: float
    description: str


def parse_count(words: list[str]) -> float:
    number = float(words[0])  # accepts 1e6
    return int(number) if number.is_integer() else number


def parse_literal(text: str) -> Any:
    """JSON, or a Python literal, which is how a W&B sweep passes lists and dictionaries."""
    try:
        return json.loads(text)
    except ValueError as error:
        try:
            return ast.literal_eval(text)
        except ValueError, SyntaxError, TypeError:
            raise error from None


def to_json_value(value: Any) -> Any:
    """`value` as it would be read back from a JSON file. NumPy values and paths are converted."""

    def convert(item: object) -> object:
        if isinstance(item, np.ndarray | np.generic):
            return item.tolist()
        if isinstance(item, os.PathLike):
            return os.fspath(item)
        raise TypeError(f"{type(item).__name__} is not a JSON type")

    return json.loads(json.dumps(value, default=convert))


COUNT_PARSER = tyro.constructors.PrimitiveConstructorSpec(
    nargs=1,
    metavar="INT",
    instance_from_str=parse_count,
    is_instance=lambda value: True,
    str_from_instance=lambda value: [str(value)],
)
JSON_PARSER = tyro.constructors.PrimitiveConstructorSpec(
    nargs=1,
    metavar="JSON",
    instance_from_str=lambda words: parse_literal(words[0]),
    is_instance=lambda value: True,
    str_from_instance=lambda value: [json.dumps(value)],
)
NonNegativeInt = Annotated[int, COUNT_PARSER, Range(0, 4e12, "an integer from 0 to 4e12")]
PositiveInt = Annotated[int, COUNT_PARSER, Range(1, 4e12, "an integer from 1 to 4e12")]
Fraction = Annotated[float, Range(0, 1, "between 0 and 1")]
PositiveFloat = Annotated[float, Range(math.ulp(0), math.nextafter(math.inf, 0), "finite and above 0")]
NonNegativeFloat = Annotated[float, Range(0, math.nextafter(math.inf, 0), "finite and 0 or more")]
JsonObject = Annotated[dict[str, Any], JSON_PARSER]


def get_default_wandb_project() -> str:
    return os.environ.get("WANDB_PROJECT") or "cleanRL"


@dataclass(kw_only=True)
class RunArgs:
    """The flags that every script has. A script's `Args` adds its own, and overrides defaults."""

    env_id: str = "Hopper-v5"  # a Gymnasium id, module:Id-v0, module:ClassOrFactory or envpool:Task
    env_kwargs: JsonObject = field(default_factory=dict)  # keyword arguments for the env, as a JSON object
    total_timesteps: PositiveInt = 1_000_000  # transitions to collect, over all envs
    num_envs: PositiveInt = 1  # envs stepped together
    hidden_sizes: tuple[int, ...] = (256, 256)  # widths of the hidden layers
    gamma: Fraction = 0.99  # discount factor
    anneal_lr: bool = False  # decay the learning rates linearly towards 0
    normalize_obs: bool = False  # standardize observations by their running mean and standard deviation
    normalize_reward: bool = False  # divide rewards by the running standard deviation of the discounted return
    obs_norm_warmup: NonNegativeInt = 0  # steps of random actions that initialize the observation statistics
    freeze_obs_norm: bool = False  # keep the observation statistics fixed after that warm-up
    seed: NonNegativeInt = 1  # the same seed gives the same run
    cuda: bool = True  # train on a GPU if there is one
    exp_name: str = ""  # names the run directory, and groups runs in plots
    runs_dir: str = "runs"  # the parent of the run directories
    track: bool = False  # log to Weights & Biases as well as TensorBoard
    wandb_project_name: str = field(default_factory=get_default_wandb_project)  # the W&B project, or WANDB_PROJECT
    wandb_entity: str | None = None  # the W&B user or team
    capture_video: bool = False  # record the first episode of each evaluation
    eval_frequency: NonNegativeInt = 0  # steps between evaluations; there is always one at the end
    eval_episodes: PositiveInt = 10  # episodes per evaluation
    save_model: bool = True  # write the policy and the checkpoint: every five minutes, when stopped and at the end
    checkpoint_frequency: NonNegativeInt = 0  # also write them every this many steps
    resume: str | None = None  # a run directory to continue, with the flags that it was started with

    def validate(self) -> None:
        """Convert each flag to its declared type, and raise UsageError for an invalid value or combination."""
        for name, hint in get_type_hints(type(self), include_extras=True).items():
            setattr(self, name, convert_flag(name, hint, getattr(self, name)))
        require(isinstance(self.env_kwargs, dict), "--env-kwargs must be a JSON object")
        with translate_errors("the flags and --env-kwargs must be JSON values, for config.json", TypeError, ValueError):
            self.to_json()
        require(min(self.hidden_sizes, default=0) >= 1, "--hidden-sizes needs one or more widths, each 1 or more")
        require(self.seed < 2**31, "--seed must be below 2147483648")
        require(self.normalize_obs or not self.obs_norm_warmup, "--obs-norm-warmup needs --normalize-obs")
        require(self.obs_norm_warmup or not self.freeze_obs_norm, "--freeze-obs-norm needs --obs-norm-warmup N")
        require(self.save_model or not self.checkpoint_frequency, "--checkpoint-frequency needs --save-model")

    def to_json(self) -> dict[str, Any]:
        return to_json_value(asdict(self))


@dataclass(kw_only=True)
class GymnasiumArgs(RunArgs):
    env_wrappers: tuple[str, ...] = ()  # wrappers for every env, innermost first, as 'module:Wrapper(key=literal)'
    log_info: tuple[str, ...] = ()  # keys of the env's info, whose episode means are logged under info/
    async_envs: bool = False  # step the envs in a pool of worker processes
    num_workers: NonNegativeInt = 0  # the size of that pool; 0 for one worker per core
    init_from: str | None = None  # a run directory whose networks and statistics this run starts from

    def validate(self) -> None:
        super().validate()
        for wrapper in self.env_wrappers:
            parse_wrapper(wrapper)
        require(self.async_envs or self.resume or not self.num_workers, "--num-workers needs --async-envs")


@dataclass(kw_only=True)
class OffPolicyArgs(GymnasiumArgs):
    """The flags that the replay buffer and the update schedule read."""

    buffer_size: PositiveInt = 1_000_000  # capacity of the replay buffer, in transitions
    batch_size: PositiveInt = 256  # transitions per update
    learning_starts: NonNegativeInt = 25_000  # steps of uniformly random actions before the first update
    updates_per_step: PositiveFloat = 1.0  # critic updates per transition
    n_step: PositiveInt = 1  # rewards to sum before bootstrapping
    policy_frequency: PositiveInt = 2  # critic updates per update of the actor and the target networks
    overlap: bool = False  # step the envs while the GPU updates; the acting policy then lags by one round

    @property
    def warmup_steps(self) -> int:
        """The steps before the first update."""
        return max(self.learning_starts, self.obs_norm_warmup)

    @property
    def random_steps(self) -> int:
        """With --init-from, the loaded policy collects the warm-up's transitions."""
        return 0 if self.init_from else self.warmup_steps

    @property
    def total_updates(self) -> float:
        return (self.total_timesteps - self.warmup_steps) * self.updates_per_step

    def validate(self) -> None:
        super().validate()
        has_update = self.total_updates >= self.policy_frequency
        require(has_update, "no update would happen: raise --total-timesteps past --learning-starts")
        require(self.buffer_size >= self.n_step * self.num_envs, "--buffer-size must be at least --n-step x --num-envs")


def merge_saved_flags(defaults: dict[str, Any], saved_flags: dict[str, Any]) -> dict[str, Any]:
    """The saved value of each flag that has one. JSON has turned tuples into lists."""
    flags = {name: saved_flags.get(name, default) for name, default in defaults.items()}
    return {name: tuple(value) if isinstance(defaults[name], tuple) else value for name, value in flags.items()}


def format_flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def convert_flag(name: str, hint: Any, value: Any) -> Any:
    """`value` as the type `hint`. Callers in Python pass NumPy scalars, paths, lists and floats such as 3e2."""
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    if name in ("runs_dir", "resume", "init_from") and value is not None:
        return os.path.expanduser(value)
    if hint == tuple[int, ...]:
        with translate_errors(f"{format_flag(name)} must be a sequence of integers", TypeError):
            return tuple(convert_flag(name, NonNegativeInt, item) for item in value)
    if hint == tuple[str, ...]:
        items = [value] if isinstance(value, str) else value
        are_strings = isinstance(items, list | tuple) and all(isinstance(item, str) for item in items)
        require(are_strings, f"{format_flag(name)} must be a sequence of strings, not {value!r}")
        return tuple(items)
    if get_origin(hint) is Literal:
        require(value in hint.__args__, f"{format_flag(name)} must be one of {hint.__args__}, not {value!r}")
    for bounds in getattr(hint, "__metadata__", ()):
        if isinstance(bounds, Range):
            is_valid = isinstance(value, numbers.Real) and bounds.low <= float(value) <= bounds.high
            is_valid = is_valid and (hint.__origin__ is float or float(value).is_integer())
            require(is_valid, f"{format_flag(name)} must be {bounds.description}, not {value!r}")
            return hint.__origin__(value)
    return value
