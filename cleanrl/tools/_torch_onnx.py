"""Tracing an edited PyTorch actor as an ONNX graph."""

import logging
import warnings
from typing import Any

import torch
from torch import Tensor, nn

from cleanrl.runtime.errors import require_extra, translate_errors
from cleanrl.runtime.script_policy import ScriptPolicy

with require_extra("onnx"):
    import onnx
    import onnxscript  # noqa: F401  # torch.onnx imports it only when it exports


class NoiseFreeActor(nn.Module):
    """The actor as `select_action` calls it. SAC's also takes a noise of 0, and also returns a log-density."""

    def __init__(self, actor: nn.Module, other_inputs: tuple[Any, ...]) -> None:
        super().__init__()
        self.actor = actor
        self.other_inputs = other_inputs

    def forward(self, obs: Tensor) -> Tensor:
        outputs = self.actor(obs, *self.other_inputs)
        return outputs[0] if isinstance(outputs, tuple) else outputs


def trace_actor(policy: ScriptPolicy) -> onnx.ModelProto:
    """A model from normalized observations to actions in the normalized action space."""
    actor = policy.agent.get_evaluated_module()
    calls: list[tuple[Any, ...]] = []
    with actor.register_forward_pre_hook(lambda _, inputs: calls.append(inputs)):
        policy.select_action(policy.probe_obs)
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)  # it lists the operators of absent packages
    with translate_errors("torch.onnx cannot export this actor", Exception), warnings.catch_warnings(action="ignore"):
        obs, *other_inputs = calls[0]
        module = NoiseFreeActor(actor, tuple(other_inputs)).eval()
        program: Any = torch.onnx.export(module, (obs,), dynamic_shapes=({0: "batch"},), verbose=False)
    return program.model_proto
