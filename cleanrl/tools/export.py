"""`cleanrl export`: a policy as one ONNX file, with its normalization and bounds inside."""

import json
from pathlib import Path
from typing import Any, Literal

import numpy as np
from numpy.typing import DTypeLike

from cleanrl.runtime.errors import require, require_extra
from cleanrl.runtime.observations import get_flat_size
from cleanrl.runtime.policy import FLOAT32_OFFSET_LIMIT, OBS_CLIP, Layers, Policy
from cleanrl.runtime.script_policy import ScriptPolicy
from cleanrl.tools._output import write_output
from cleanrl.tools._saved_run import SavedRun

with require_extra("onnx"):
    import onnx
    from onnx import helper, numpy_helper
    from onnx.reference import ReferenceEvaluator


def get_onnx_type(dtype: DTypeLike) -> int:
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


class NodeChain:
    """A graph in which each node takes the previous node's output, and constants."""

    def __init__(self, dtype: DTypeLike) -> None:
        self.dtype = np.dtype(dtype)
        self.nodes: list[onnx.NodeProto] = []
        self.constants: list[onnx.TensorProto] = []

    def get_output(self) -> str:
        return self.nodes[-1].output[0] if self.nodes else "obs"

    def append_node(self, operator: str, inputs: list[str], **attributes: Any) -> None:
        self.nodes.append(helper.make_node(operator, inputs, [f"{operator}{len(self.nodes)}"], **attributes))

    def append(self, operator: str, *operands: Any, operand_dtype: DTypeLike | None = None, **attributes: Any) -> None:
        inputs = [self.get_output()]
        for operand in operands:
            inputs.append(f"constant{len(self.constants)}")
            self.constants.append(numpy_helper.from_array(np.asarray(operand, operand_dtype or self.dtype), inputs[-1]))
        self.append_node(operator, inputs, **attributes)

    def append_graph(self, graph: onnx.GraphProto) -> None:
        """`graph` has one input and one output."""
        graph = onnx.compose.add_prefix_graph(graph, "actor/")
        self.append("Identity")
        self.nodes[-1].output[0] = graph.input[0].name
        self.nodes += graph.node
        self.constants += graph.initializer
        self.append_node("Identity", [graph.output[0].name])

    def cast(self, dtype: DTypeLike) -> None:
        if self.dtype != dtype:
            self.dtype = np.dtype(dtype)
            self.append("Cast", to=get_onnx_type(dtype))


def round_bounds_inwards(policy: Policy, dtype: np.dtype) -> tuple[np.ndarray, np.ndarray]:
    low = policy.low.astype(dtype)
    high = policy.high.astype(dtype)
    inner_low = np.where(low < policy.low, np.nextafter(low, high), low)
    return inner_low, np.where(high > policy.high, np.nextafter(high, low), high)


def append_elu(chain: NodeChain) -> None:
    """max(x, exp(min(x, 0)) - 1). ONNX Runtime's own Elu has no float64 kernel."""
    x = chain.get_output()
    chain.append("Min", 0)
    chain.append("Exp")
    chain.append("Sub", 1)
    chain.append_node("Max", [x, chain.get_output()])


def append_branch(chain: NodeChain, source: str, layers: Layers) -> str:
    """The steps of `apply_branch`, on the value named `source`. Returns the name of the result."""
    chain.append_node("Identity", [source])
    for index, (weight, bias) in enumerate(layers):
        if index:
            append_elu(chain)
        chain.append("Gemm", weight, bias)
    x = chain.get_output()
    chain.append("Abs")
    chain.append("ReduceMean", axes=[-1])
    chain.append("Max", 1e-8)
    chain.append_node("Div", [x, chain.get_output()])
    return chain.get_output()


def append_layers(chain: NodeChain, policy: Policy) -> None:
    if policy.branches:
        source = chain.get_output()
        chain.append_node("Concat", [append_branch(chain, source, layers) for layers in policy.branches], axis=-1)
    for weight, bias in policy.layers[:-1]:
        chain.append("Gemm", weight, bias)
        chain.append(policy.activation.capitalize())
    chain.append("Gemm", *(array[..., : len(policy.low)] for array in policy.layers[-1]))
    if policy.squash == "tanh":
        chain.append("Tanh")


def require_same_actions(model: onnx.ModelProto, policy: ScriptPolicy, obs: np.ndarray) -> None:
    """Only the actor is traced, so an edit to the code around it would be missing."""
    outputs: Any = ReferenceEvaluator(model).run(None, {"obs": obs})
    remedy = "move edits of the normalizer, select_action and scale_action into the actor's forward"
    require(policy.matches_probes(outputs[0].reshape(len(obs), -1)), f"the export would act differently: {remedy}")


def convert_to_onnx(policy: Policy, precision: Literal["auto", "float32", "float64"] = "auto") -> onnx.ModelProto:
    """The steps of `Policy.predict`. `auto` uses float64 only where an offset exceeds what float32 can resolve."""
    input_dtype = np.float32 if precision == "float32" else policy.input_dtype
    layer_dtype = np.float64 if precision == "float64" else np.float32
    has_offset_bounds = (abs(policy.action_bias) > FLOAT32_OFFSET_LIMIT * policy.action_scale)[policy.action_scale > 0]
    needs_float64_output = precision == "float64" or (precision == "auto" and has_offset_bounds.any())
    output_dtype = policy.action_dtype
    if output_dtype == np.float64 and not needs_float64_output:
        output_dtype = np.dtype(np.float32)

    chain = NodeChain(input_dtype)
    chain.append("Flatten")
    if policy.obs_stats is not None:  # not folded into the first layer, which would lose digits far from zero
        mean, std = policy.obs_stats
        rounded_mean = mean.astype(input_dtype)
        chain.append("Sub", rounded_mean)
        if (rounded_mean != mean).any():
            chain.append("Sub", mean - rounded_mean)
        chain.append("Mul", 1 / std.astype(float))  # 0 for a feature that never varied
        chain.append("Max", -OBS_CLIP)
        chain.append("Min", OBS_CLIP)
    chain.cast(layer_dtype)
    opsets = [helper.make_opsetid("", 17)]
    if isinstance(policy, ScriptPolicy):
        require(policy.config["script"]["framework"] == "torch", "an edited actor can be exported only from PyTorch")
        require(precision != "float64", "an edited actor computes in float32: omit --float64")
        from cleanrl.tools._torch_onnx import trace_actor  # imports torch

        actor_model = trace_actor(policy)
        chain.append_graph(actor_model.graph)
        opsets = list(actor_model.opset_import)
    else:
        append_layers(chain, policy)
    chain.cast(np.promote_types(layer_dtype, output_dtype))
    chain.append("Mul", policy.action_scale)
    chain.append("Add", policy.action_bias)
    chain.cast(output_dtype)
    low, high = round_bounds_inwards(policy, output_dtype)
    chain.append("Max", low)
    chain.append("Min", high)
    chain.append("Reshape", [-1, *policy.action_shape], operand_dtype=np.int64)
    chain.nodes[-1].output[0] = "action"

    first = policy.obs_components[0]
    obs_shape = [get_flat_size(policy.obs_components)] if first["path"] or "one_hot" in first else first["shape"]
    obs = helper.make_tensor_value_info("obs", get_onnx_type(input_dtype), ["batch", *obs_shape])
    action = helper.make_tensor_value_info("action", get_onnx_type(output_dtype), ["batch", *policy.action_shape])
    graph = helper.make_graph(chain.nodes, "policy", [obs], [action], chain.constants)
    model = helper.make_model_gen_version(graph, opset_imports=opsets, producer_name="cleanrl")
    helper.set_model_props(model, {"spaces": json.dumps(policy.config["spaces"])})
    onnx.checker.check_model(model, full_check=True)
    if isinstance(policy, ScriptPolicy):
        require_same_actions(model, policy, policy.probe_obs.astype(input_dtype).reshape(-1, *obs_shape))
    return model


def main(
    run: Path,
    /,
    output: Path = Path("policy.onnx"),
    float32: bool = False,
    float64: bool = False,
    script: Path | None = None,
) -> None:
    """Write a run's policy as ONNX: input `obs`, raw and batched; output `action`, in the env's units.

    Args:
        run: A run directory, or a policy file.
        output: The .onnx file to write.
        float32: Use only float32, even for observations or bounds whose offset needs float64.
        float64: Compute the layers in float64, which matches `predict` more closely.
        script: The PyTorch script that trained the policy, if its actor was edited.
    """
    require(not (float32 and float64), "pass --float32 or --float64, not both")
    saved_run = SavedRun(run, script)
    model = convert_to_onnx(saved_run.policy, "float32" if float32 else "float64" if float64 else "auto")
    with write_output(output, ".onnx") as temporary_path:
        onnx.save(model, temporary_path)
    saved_run.report_status()
    for value in model.graph.input[0], model.graph.output[0]:
        if value.type.tensor_type.elem_type == onnx.TensorProto.DOUBLE and not float64:
            print(f"`{value.name}` is float64, because its values lie too far from zero for float32.")
