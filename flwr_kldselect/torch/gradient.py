"""A whole train handler: the gradient of any model on the round's quota."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np
import torch
from flwr.app import Message
from torch import Tensor, nn
from torch.utils.data import DataLoader

from flwr_kldselect import protocol
from flwr_kldselect.checks import brief
from flwr_kldselect.client.classes import Classes
from flwr_kldselect.client.gradient import reply_with, sent_model
from flwr_kldselect.client.labels import Labels
from flwr_kldselect.client.sampler import QuotaSampler
from flwr_kldselect.client.turn import current_turn
from flwr_kldselect.npy import views
from flwr_kldselect.protocol import MisuseError
from flwr_kldselect.selection.counts import Ints, widen
from flwr_kldselect.torch.batches import Loss, cross_entropy, on_device, own_loss
from flwr_kldselect.torch.loader import look_at_labels, over_quota
from flwr_kldselect.torch.private import LossOf, private_backward
from flwr_kldselect.torch.reference import Reference


def one_step(
    message: Message,
    model: nn.Module,
    loader: DataLoader[Any],
    labels: Labels,
    *,
    loss: Loss | None = None,
    reference: Any = None,
    classes: Classes | None = None,
) -> Message:
    """Load the model that ``OneStep`` has sent, and reply with its gradient on the quota.

    It needs the memory of one of the loader's batches, and sends only what is trainable.
    BatchNorm that brings statistics keeps them. Otherwise it takes those of a reference batch,
    so that the model is the same function on every node. With ``kldselect-train-epsilon`` in the
    node config, the reply is differentially private for each sample.

    Parameters
    ----------
    message : Message
        The train message. It may leave out frozen arrays, which then stay as they are.
    model : Module
        On any device, and in any precision. Batches are moved to its first parameter.
    loader, labels, classes
        As for ``with_quota``.
    loss : callable, optional
        Takes the model and a batch, and returns the mean loss over the batch. The default is
        cross-entropy, on pairs of inputs and targets, or on dicts with ``label`` or ``labels``.
    reference : tensor, tuple or dict, optional
        A few dozen public inputs, the same on all nodes, as the model is called with them.
        The default is noise.
    """
    sent = {name: torch.tensor(array) for name, array in views(sent_model(message)).items()}
    _load(model, sent)
    turn = current_turn.get()
    loss_of: LossOf = cross_entropy if loss is None else partial(own_loss, loss)
    # A private node makes its own draw, from all its samples.
    quota = QuotaSampler({} if turn else message, labels, classes=classes)

    state, parameters = _tensors(model), [p for p in model.parameters() if p.requires_grad]
    with Reference(model, reference) as normaliser, torch.enable_grad():
        _check_sent(state, sent, [*parameters, *normaliser.blanks])
        gradient = _Sum(parameters)
        if turn:
            if normaliser.blanks and reference is None:
                cause = "noise would take its form from private samples"
                raise MisuseError(f"{protocol.NEEDS_REFERENCE}, since {cause}")
            noise = private_backward(turn, message, model, loss_of, loader, quota)
            count, factor, metrics = turn.size, 1 / turn.size, {protocol.NOISE: noise / turn.size}
        else:
            factor, mean, is_as_labelled = _in_batches(gradient, model, loss_of, loader, quota)
            count, metrics = len(quota), {protocol.LOSS: mean}
            if not is_as_labelled:
                look_at_labels(loader, message, quota)
        gradient.collect()
        normaliser.backward()
        gradient.collect()

    statistics = _by_name(normaliser.statistics, state, sent)
    rest = {} if turn else {name: a for name, a in sent.items() if name not in statistics}
    others = {protocol.STATISTICS: statistics, protocol.BUFFERS: _changed_buffers(model, rest)}
    gradients = _by_name(gradient.scaled(factor), state, sent)
    return reply_with(message, gradients, count, metrics, others)


def _in_batches(
    gradient: "_Sum", model: nn.Module, loss: LossOf, loader: DataLoader[Any], quota: QuotaSampler
) -> tuple[float, float, bool]:
    """Add up the batches. Return the factor to the mean, the loss, and whether the labels fit."""
    quota.local_steps = None  # the batches are slices of one step, and as large as the loader's
    batches, losses, seen = over_quota(loader, quota), [], []
    sizes = list(map(len, batches.batch_sampler or ()))
    for size, batch in zip(sizes, batches, strict=True):
        mean, targets = loss(model, on_device(batch, model), True)
        # Near 1, since a small factor would make float16 underflow.
        (mean * (size / max(sizes))).backward()  # type: ignore[no-untyped-call]
        gradient.collect()
        losses.append(mean.detach())
        seen.append(targets)
    mean_loss = float(np.average([value.item() for value in losses], weights=sizes))
    return max(sizes) / sum(sizes), mean_loss, _are_as_labelled(seen, quota.class_counts)


class _Sum:
    """The sum of several backward passes, dense and in float32 or wider."""

    def __init__(self, parameters: list[nn.Parameter]) -> None:
        self._parameters, self._totals = parameters, dict[int, Tensor]()
        for parameter in parameters:
            parameter.grad = None

    def collect(self) -> None:
        for parameter in self._parameters:
            if (part := parameter.grad) is not None:
                parameter.grad = None
                if id(parameter) in self._totals:
                    self._totals[id(parameter)].add_(part)
                else:
                    self._totals[id(parameter)] = _widened(part.to_dense())

    def scaled(self, factor: float) -> dict[int, Tensor]:
        """Return the totals by their parameter's ``id``, and zeros for one that went unused."""
        if not self._totals:
            raise MisuseError("the loss depends on no parameter that requires a gradient")
        unused = {id(p): torch.zeros_like(p) for p in self._parameters if id(p) not in self._totals}
        return unused | {key: total.mul_(factor) for key, total in self._totals.items()}


def _load(model: nn.Module, sent: Mapping[str, Tensor]) -> None:
    try:
        unknown = model.load_state_dict(sent, strict=False).unexpected_keys
    except RuntimeError as error:
        raise MisuseError(f"the node's model is not the server's: {error}") from None
    if unknown:
        raise MisuseError(f"the node's model lacks the server's arrays {brief(unknown, 200)}")


def _tensors(model: nn.Module) -> dict[str, Tensor]:
    state = model.state_dict(keep_vars=True)
    return {name: value for name, value in state.items() if isinstance(value, Tensor)}


def _check_sent(state: Mapping[str, Tensor], sent: Mapping[str, Tensor], own: list[Tensor]) -> None:
    """Refuse to train what each node would start anew. A tied array needs only one of its names."""
    if lacking := set(map(id, own)) - {id(state.get(name)) for name in sent}:
        names = [name for name, tensor in state.items() if id(tensor) in lacking]
        raise MisuseError(
            f"the server has not sent {brief(names, 200)}, which training changes. Start it with "
            "these arrays too, or set requires_grad=False on the nodes"
        )


def _are_as_labelled(seen: list[Tensor | None], wanted: Ints) -> bool:
    """Tell whether the targets are the quota's classes. Refuse those that are other classes."""
    targets = [t for t in seen if t is not None and t.ndim == 1]
    if sum(map(len, targets)) != wanted.sum():
        return False
    found = np.bincount(torch.cat(targets).cpu().numpy().clip(0), minlength=len(wanted))
    if (found != widen(wanted, len(found))).any():
        raise MisuseError(
            "the batches' targets are not the classes that the labels name. Read both after the "
            "same split or shuffle, and give that a seed. If they are meant to differ, pass loss="
        )
    return True


def _by_name(
    values: Mapping[int, Tensor], state: Mapping[str, Tensor], sent: Mapping[str, Tensor]
) -> dict[str, Any]:
    """Return values under each name that the server has for the tensor with their ``id``."""
    return {n: _as_array(values[id(state[n])]) for n in sent if id(state.get(n)) in values}


def _changed_buffers(model: nn.Module, sent: Mapping[str, Tensor]) -> dict[str, Any]:
    buffers = model.named_buffers(remove_duplicate=False)
    changed = {n: b for n, b in buffers if n in sent and not torch.equal(b, sent[n].to(b))}
    if any(name.endswith("num_batches_tracked") for name in changed):
        raise MisuseError(
            "BatchNorm has normalised by the node's own skewed batch. Do not call train() in the "
            "loss or in forward: one_step sets the mode"
        )
    return {name: _as_array(buffer) for name, buffer in changed.items()}


def _widened(values: Tensor) -> Tensor:
    is_float = values.is_floating_point()
    return values.to(torch.promote_types(values.dtype, torch.float32)) if is_float else values


def _as_array(values: Tensor) -> Any:
    return _widened(values).numpy(force=True)
