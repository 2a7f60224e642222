"""Faster equivalents of three PyTorch building blocks. Each can be replaced by the stock one that it names."""

import inspect
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn

ONEDNN_MIN_BATCH_SIZE = 32
USES_ONEDNN = torch.backends.cpu.get_cpu_capability() == "AVX512"  # without AVX-512, MKL is faster


def onednn_matmul(left: Tensor, right: Tensor) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise.default(left, right.T, None, "none", [], "")


class OneDnnLinearReLU(torch.autograd.Function):
    """relu(x @ weight.T + bias) on oneDNN, whose matrix product is twice as fast as MKL's on AMD with AVX-512."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        y = torch.ops.mkldnn._linear_pointwise.default(x, weight, bias, "relu", [], "")
        ctx.save_for_backward(x, weight, y)
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, y = ctx.saved_tensors
        # oneDNN's product has no derivative, and create_graph=True, as in a gradient penalty, needs one.
        matmul = torch.matmul if torch.is_grad_enabled() else onednn_matmul
        grad = torch.ops.aten.threshold_backward.default(grad, y, 0)
        x_grad = matmul(grad, weight) if ctx.needs_input_grad[0] else None
        weight_grad = matmul(grad.T, x) if ctx.needs_input_grad[1] else None
        bias_grad = grad.sum(0) if ctx.needs_input_grad[2] else None
        return x_grad, weight_grad, bias_grad


def supports_onednn(x: Tensor, layer: nn.Linear) -> bool:
    return (
        x.is_cpu
        and x.ndim == 2
        and len(x) >= ONEDNN_MIN_BATCH_SIZE
        and x.dtype == layer.weight.dtype == torch.float32
        and layer.bias is not None
        and not torch._C._are_functorch_transforms_active()
        and torch.autograd.forward_ad._current_level < 0
        and not torch.is_autocast_enabled("cpu")
        and not torch.compiler.is_compiling()
    )


def is_unmodified(layer: nn.Module, *layer_types: type[nn.Module]) -> bool:
    has_hooks = layer._forward_hooks or layer._forward_pre_hooks or layer._backward_hooks or layer._backward_pre_hooks
    return type(layer) in layer_types and not has_hooks


class FastSequential(nn.Sequential):
    """nn.Sequential that computes an nn.Linear and a following ReLU or Tanh in one step. Others run as usual."""

    def forward(self, x: Tensor) -> Tensor:
        layers: list[Any] = list(self._modules.values())
        while layers:
            layer = layers.pop(0)
            if not is_unmodified(layer, nn.Linear):
                x = layer(x)
                continue
            weight = layer._parameters["weight"]  # attribute access on a module is slow
            bias = layer._parameters["bias"]
            is_fused = layers and is_unmodified(layers[0], nn.ReLU, nn.Tanh)
            activation = type(layers.pop(0)) if is_fused else None
            if activation is nn.ReLU and USES_ONEDNN and supports_onednn(x, layer):
                x = OneDnnLinearReLU.apply(x.contiguous(), weight, bias)  # slices are slow in oneDNN
            else:
                x = nn.functional.linear(x, weight, bias)
                if activation is not None:
                    x = x.relu_() if activation is nn.ReLU else x.tanh_()
        return x


class Adam(torch.optim.Optimizer):
    """torch.optim.Adam(fused=True) without its per-step checks, which outweigh the kernel on small networks."""

    # The inherited methods have a decorator that imports torch._dynamo, which takes over a second.
    add_param_group = inspect.unwrap(torch.optim.Optimizer.add_param_group)
    state_dict = inspect.unwrap(torch.optim.Optimizer.state_dict)
    load_state_dict = inspect.unwrap(torch.optim.Optimizer.load_state_dict)

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
    ) -> None:
        super().__init__(params, {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay, "fused": True})

    def zero_grad(self, set_to_none: bool = True) -> None:
        for group in self.param_groups:
            for parameter in group["params"]:
                parameter.grad = None if set_to_none or parameter.grad is None else parameter.grad.zero_()

    def step(self, closure: Callable[[], float] | None = None) -> Any:
        for hook in self._optimizer_step_pre_hooks.values():
            hook(self, (), {})
        loss = None if closure is None else closure()
        for group in self.param_groups:
            parameters = [parameter for parameter in group["params"] if parameter.grad is not None]
            states = [self.state[parameter] or self.initialize_state(parameter) for parameter in parameters]
            if not parameters:
                continue
            steps = [state["step"] for state in states]
            torch._foreach_add_(steps, steps[0].new_ones(()), alpha=1)  # a tensor is converted once, not per step
            torch._fused_adam_(
                parameters,
                [parameter.grad for parameter in parameters],
                [state["exp_avg"] for state in states],
                [state["exp_avg_sq"] for state in states],
                [],
                steps,
                lr=group["lr"],
                beta1=group["betas"][0],
                beta2=group["betas"][1],
                weight_decay=group["weight_decay"],
                eps=group["eps"],
                amsgrad=False,
                maximize=False,
            )
        for post_hook in self._optimizer_step_post_hooks.values():
            post_hook(self, (), {})
        return loss

    step.hooked = True  # type: ignore[attr-defined]  # or the base class would wrap it in a profiler annotation

    def initialize_state(self, parameter: Tensor) -> dict[str, Tensor]:
        state = self.state[parameter]
        state["step"] = torch.zeros((), dtype=torch.float32, device=parameter.device)
        state["exp_avg"] = torch.zeros_like(parameter)
        state["exp_avg_sq"] = torch.zeros_like(parameter)
        return state


def clip_grad_norm_(parameters: Iterable[Tensor], max_norm: float) -> Tensor:
    """nn.utils.clip_grad_norm_ for parameters on one device, with a single reduction."""
    grads = [parameter.grad for parameter in parameters if parameter.grad is not None]
    norm = torch.linalg.vector_norm(torch._utils._flatten_dense_tensors(grads))
    torch._foreach_div_(grads, norm.add(1e-6).div_(max_norm).clamp_(min=1))
    return norm
