"""Batches in their usual forms, and the default loss on them."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from flwr_kldselect.checks import brief
from flwr_kldselect.client.label_check import USUAL_KEYS
from flwr_kldselect.protocol import MisuseError

Loss = Callable[[Any, Any], Tensor]
_PASS_A_LOSS = "Pass loss=lambda model, batch: ..., which returns the mean over the batch"


def mapped(function: Callable[[Tensor], Tensor], value: Any) -> Any:
    """Return a copy of nested lists, tuples and mappings, with the function's tensors."""
    if isinstance(value, Tensor):
        return function(value)
    if isinstance(value, Mapping):
        return type(value)(**{key: mapped(function, item) for key, item in value.items()})
    if isinstance(value, list | tuple):
        return getattr(type(value), "_make", type(value))([mapped(function, v) for v in value])
    return value


def on_device(batch: Any, model: nn.Module) -> Any:
    """Return a batch where the model's first parameter is."""
    device = next(model.parameters()).device
    if hasattr(batch, "to"):  # a tensor, or a library's own kind of batch
        return batch.to(device)
    return mapped(lambda tensor: tensor.to(device), batch)


def cross_entropy(model: nn.Module, batch: Any, may_look: bool = True) -> tuple[Tensor, Tensor]:
    """Return the mean loss of a pair or a dict, and its targets. Under vmap, values are hidden."""
    inputs, targets = _split(batch)
    inputs = in_precision(inputs, model)
    logits = model(**inputs) if isinstance(inputs, Mapping) else model(inputs)
    logits = getattr(logits, "logits", logits)
    if isinstance(logits, Tensor) and logits.ndim == len(targets) == 1:  # the model has squeezed
        logits = logits[None]
    if not isinstance(logits, Tensor) or logits.ndim < 2 or logits.shape[1] < 2:
        found = f"shape {tuple(logits.shape)}" if hasattr(logits, "shape") else type(logits)
        raise MisuseError(f"cross-entropy needs a logit for each class: {found}. {_PASS_A_LOSS}")
    if not targets.is_floating_point() and targets.shape != logits.shape:
        targets = targets.reshape(len(logits), *logits.shape[2:]).long()
        if may_look and targets.max() >= logits.shape[1]:  # PyTorch would quote the label
            raise ValueError(f"a target is beyond the model's {logits.shape[1]} outputs")
    elif targets.shape != logits.shape or (may_look and (abs(targets.sum(1) - 1) > 0.01).any()):
        raise MisuseError(f"the targets are neither classes nor their shares. {_PASS_A_LOSS}")
    wide = logits.to(torch.promote_types(logits.dtype, torch.float32))
    targets = targets.to(wide) if targets.shape == logits.shape else targets
    return nn.functional.cross_entropy(wide, targets), targets


def in_precision(inputs: Any, model: nn.Module) -> Any:
    """Return inputs whose floats are of the type of the model's first parameter."""
    first = next(model.parameters())
    if not first.is_floating_point():
        return inputs
    return mapped(lambda x: x.to(first.dtype) if x.is_floating_point() else x, inputs)


def _split(batch: Any) -> tuple[Any, Tensor]:
    if isinstance(batch, tuple | list) and len(batch) == 2 and isinstance(batch[1], Tensor):
        return batch[0], batch[1]
    if not isinstance(batch, Mapping):
        raise MisuseError(f"a batch is no pair of inputs and targets, and no dict. {_PASS_A_LOSS}")
    inputs = {key: value for key, value in batch.items() if isinstance(value, Tensor)}
    names = [key for key in USUAL_KEYS if key in inputs]
    if len(names) != 1 or len(inputs) < 2:
        raise MisuseError(
            f"a batch has the tensors {brief(list(inputs), 200)}, and needs inputs and one of "
            f"{', '.join(USUAL_KEYS)}. {_PASS_A_LOSS}"
        )
    targets = inputs.pop(names[0])
    return inputs if len(inputs) > 1 else inputs.popitem()[1], targets


def own_loss(loss: Loss, model: nn.Module, batch: Any, may_look: bool) -> tuple[Tensor, None]:
    """Return the user's loss as ``cross_entropy`` does, though its targets are unknown."""
    with _WatchedMeans():
        mean = loss(model, batch)
    if not (isinstance(mean, Tensor) and mean.numel() == 1 and mean.requires_grad):
        found = f"shape {tuple(mean.shape)}" if isinstance(mean, Tensor) else type(mean).__name__
        raise MisuseError(f"loss= must return one number that has a gradient, got {found}")
    return mean, None


class _WatchedMeans(torch.overrides.TorchFunctionMode):
    """Refuses a mean that divides by the batch's class weights, as PyTorch's own does."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (nn.functional.cross_entropy, nn.functional.nll_loss):
            weight, is_mean = kwargs["weight"], kwargs["reduction"] == "mean"
            if weight is not None and is_mean and not args[1].is_floating_point():
                raise MisuseError(
                    "the loss divides by its batch's class weights, which cancels them on a skewed "
                    'node. Give it reduction="none", and take the mean of that'
                )
        return func(*args, **kwargs or {})
