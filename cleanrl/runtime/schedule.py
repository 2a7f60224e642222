"""When the off-policy scripts update, and at what fraction of their learning rates."""

from cleanrl.runtime.args import OffPolicyArgs


def count_pending_rounds(args: OffPolicyArgs, global_step: int, update_count: int) -> int:
    """Rounds of `policy_frequency` critic updates that restore the ratio `updates_per_step` at `global_step`."""
    scheduled_updates = (global_step - args.warmup_steps) * args.updates_per_step
    return max(0, int((scheduled_updates - update_count) // args.policy_frequency))


def compute_lr_fraction(args: OffPolicyArgs, update_count: int) -> float:
    """The annealing factor. The last vector step can overshoot the budget, so it is clipped at 0."""
    return max(0.0, 1 - update_count / args.total_updates) if args.anneal_lr else 1.0
