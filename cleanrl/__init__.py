"""Single-file DDPG, TD3, SAC and PPO for continuous control. Importing this loads neither torch nor JAX."""

from cleanrl.runtime.errors import RunError, UsageError
from cleanrl.runtime.policy import Policy
from cleanrl.runtime.policy_loading import load_policy

__all__ = ["Policy", "RunError", "UsageError", "load_policy"]
