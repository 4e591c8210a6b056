"""BatchNorm by the statistics of a reference batch: after Salimans et al., 2016.

A node's own batch would make the model another function on every node. The reference is the same
on all, so their gradients add up to the centralised one, and say nothing more of their data.
"""

from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from flwr_kldselect import protocol
from flwr_kldselect.protocol import MisuseError
from flwr_kldselect.torch.batches import in_precision, mapped, on_device
from flwr_kldselect.torch.noise import noise_like, random_tokens

# How far from 1 the first layer's outputs may be, as a root mean square, under the default noise.
_LEEWAY = 30
# Noise leaves some channels nearly silent, whose own variance would blow the real inputs up.
# So under noise this share of a channel's variance is the layer's mean.
_SHARED_VARIANCE = 0.5


class Reference(ExitStack):
    """While it is entered, the model trains, and its fresh BatchNorm layers use the reference.

    Layers that bring statistics keep them. Without ``inputs``, the reference is noise in the form
    of what the model is first called with.
    """

    def __init__(self, model: nn.Module, inputs: Any) -> None:
        super().__init__()
        self._model, self._inputs = model, inputs
        self._layers = {m: name for name, m in model.named_modules() if isinstance(m, _BatchNorm)}
        self._fresh = [layer for layer, name in self._layers.items() if _is_fresh(layer, name)]
        self._is_measuring = self._has_measured = False
        # For each layer, a scale and a shift that depend on the reference.
        self._affine: dict[Any, tuple[Tensor, Tensor]] = {}
        self._cuts: list[tuple[Tensor, Tensor]] = []
        self._unchecked: nn.Module | None = None
        # The fresh layers' buffers, and by their ``id`` the reference's statistics for them.
        self.blanks: list[Any] = [b for x in self._fresh for b in (x.running_mean, x.running_var)]
        self.statistics: dict[int, Tensor] = {}

    def __enter__(self) -> Self:
        with ExitStack() as undo:
            for module in self._model.modules():
                undo.callback(setattr, module, "training", module.training)
            self._train()
            for layer in self._fresh:
                undo.enter_context(layer.register_forward_pre_hook(self._before_layer))
                undo.callback(layer._parameters.update, dict(layer._parameters))
            if self._fresh and self._inputs is None:
                hook = self._model.register_forward_pre_hook(self._before_model, with_kwargs=True)
                undo.enter_context(hook)
            elif self._fresh:
                given = in_precision(on_device(self._inputs, self._model), self._model)
                is_named = isinstance(given, Mapping)
                arguments = () if is_named else given if isinstance(given, tuple) else (given,)
                self._measure(arguments, given if is_named else {})
            self.push(undo.pop_all())
        return self

    def backward(self) -> None:
        """Pass on what the batches' gradients have left at the statistics."""
        if slopes := {end: cut.grad for end, cut in self._cuts if cut.grad is not None}:
            torch.autograd.backward(list(slopes), list(slopes.values()))

    def _train(self) -> None:
        self._model.train()
        for layer in self._layers:
            layer.training = False

    def _before_model(self, model: nn.Module, arguments: Any, keywords: Any) -> None:
        if self._is_measuring or self._has_measured:
            return
        try:
            with ExitStack() as hooks:
                for table in model.modules():
                    if isinstance(table, nn.Embedding | nn.EmbeddingBag):
                        hooks.enter_context(table.register_forward_pre_hook(random_tokens))
                self._measure(*mapped(noise_like, (arguments, keywords)))
        except Exception as error:
            cause = f"the model fails on noise, with {type(error).__name__}: {error}"
            raise MisuseError(f"{protocol.NEEDS_REFERENCE}, since {cause}") from error
        self._unchecked = next(iter(self._affine), None)

    def _measure(self, arguments: Any, keywords: Any) -> None:
        # In eval mode, so that dropout cannot make the statistics differ between nodes.
        self._is_measuring = True
        self._model.eval()
        with torch.enable_grad():
            self._model(*arguments, **keywords)
        self._train()
        self._is_measuring, self._has_measured = False, True
        # The batches' backward passes end here, so the reference takes only one.
        for layer, ends in self._affine.items():
            cuts = [end.detach().requires_grad_(end.requires_grad) for end in ends]
            self._cuts += zip(ends, cuts, strict=True)
            layer._parameters.update(weight=cuts[0], bias=cuts[1])

    def _before_layer(self, layer: Any, arguments: tuple[Tensor, ...]) -> None:
        if self._is_measuring:
            if layer not in self._affine:  # a layer that is used twice has room for one set
                weight, bias = self._affine[layer] = self._fit(layer, arguments[0])
                layer._parameters.update(weight=weight, bias=bias)
        elif not self._has_measured:
            raise MisuseError(f"{protocol.NEEDS_REFERENCE}, as the loss does not call model(...)")
        elif layer is self._unchecked:
            self._unchecked = None
            _check_scale(layer, arguments[0].detach())

    def _fit(self, layer: Any, inputs: Tensor) -> tuple[Tensor, Tensor]:
        """Give the layer these inputs' statistics, and return a weight and a bias for it.

        They equal its own, but carry the gradient that belongs to the statistics. So the layer
        can run in eval mode, on PyTorch's fused kernel.
        """
        if inputs.numel() <= inputs.shape[1]:
            raise MisuseError("reference= needs several samples, or BatchNorm has no variance")
        mean, variance = _Moments.apply(inputs)
        if self._inputs is None:
            variance = variance.lerp(variance.mean(), _SHARED_VARIANCE)
        for buffer, value in ((layer.running_mean, mean), (layer.running_var, variance)):
            self.statistics[id(buffer)] = value.detach()
            buffer.copy_(value.detach())
        slope = (1 if layer.weight is None else layer.weight) * (variance + layer.eps).rsqrt()
        weight = slope * (layer.running_var.to(slope) + layer.eps).sqrt()
        bias = (0 if layer.bias is None else layer.bias) - slope * (mean - layer.running_mean)
        return weight.to(layer.running_mean.dtype), bias.to(layer.running_mean.dtype)


class _Moments(torch.autograd.Function):
    """Each channel's mean and variance, several times faster than through ``var_mean``."""

    @staticmethod
    def forward(context: Any, inputs: Tensor) -> tuple[Tensor, Tensor]:
        wide = inputs.to(torch.promote_types(inputs.dtype, torch.float32))
        mean, variance = torch.batch_norm_update_stats(wide, None, None, 0.0)
        context.save_for_backward(inputs, mean)
        return mean, variance

    @staticmethod
    def backward(context: Any, by_mean: Tensor, by_variance: Tensor) -> Tensor:
        inputs, mean = context.saved_tensors
        count, shape = inputs.numel() / len(mean), (-1, *[1] * (inputs.ndim - 2))
        slope = 2 * by_variance / count
        shift = by_mean / count - slope * mean
        return torch.addcmul(shift.view(shape), inputs, slope.view(shape))


def _is_fresh(layer: _BatchNorm, name: str) -> bool:
    if layer.running_mean is None or layer.running_var is None:
        raise MisuseError(
            f"BatchNorm {name!r} has track_running_stats=False, so it would normalise by each "
            "node's own skewed batch. Remove that argument"
        )
    return not (layer.running_mean.any() or (layer.running_var != 1).any())


def _check_scale(layer: Any, inputs: Tensor) -> None:
    """Refuse inputs that the noise does not resemble, which the model could hardly learn from."""
    mean, variance = _Moments.apply(inputs)
    squares = (variance + (mean - layer.running_mean) ** 2) / (layer.running_var + layer.eps)
    if not 1 / _LEEWAY < squares.mean().sqrt() < _LEEWAY:
        raise MisuseError(f"{protocol.NEEDS_REFERENCE}, or standardised inputs")
