"""A noisy sum of the samples' own gradients, each of norm 1 at most."""

from collections.abc import Iterator
from itertools import islice
from typing import Any

import torch
from flwr.app import Message
from torch import Tensor, nn
from torch.func import functional_call, grad, vmap
from torch.utils.data import DataLoader, default_collate

from flwr_kldselect.client.sampler import QuotaSampler
from flwr_kldselect.client.turn import Turn, secret_uniform
from flwr_kldselect.protocol import MisuseError
from flwr_kldselect.torch.batches import on_device
from flwr_kldselect.torch.default_loss import cross_entropy
from flwr_kldselect.torch.loader import look_at_labels, one_by_one, over_quota
from flwr_kldselect.torch.means import LossOf

# Each gradient is divided by its norm plus this, so there is no bound to tune: Bu et al., 2023.
_SOFTNESS = 0.01
# Gradients are held for so many numbers at once, and noise is drawn for so many.
_AT_ONCE = 2**24

Tensors = dict[str, Tensor]


def private_backward(
    turn: Turn,
    message: Message,
    model: nn.Module,
    loss: LossOf,
    loader: DataLoader[Any],
    quota: QuotaSampler,
) -> float:
    """Draw a step from ``quota`` and book it. Leave the sum in ``grad``, and return its noise."""
    objective = _Objective(model, loss)
    leaves: Tensors = {name: p for name, p in objective.named_parameters() if p.requires_grad}
    if not leaves or any(p.is_complex() for p in leaves.values()):
        raise MisuseError("a private step needs trainable parameters, and all of them real")
    if len(quota):  # whatever the draw will be
        over_quota(loader, quota)
        look_at_labels(loader, message, quota)
    quota.drawn = turn.draw(quota.labels)
    # A user's loss may squeeze a batch of one, so it gets each sample twice.
    singles = one_by_one(loader, quota, twice=loss is not cross_entropy)
    samples = (on_device(one, model) for one in singles)
    totals = {n: torch.zeros(p.shape, device=p.device) for n, p in leaves.items()}
    for gradients in _gradients(objective, leaves, samples, loader.batch_size or 1):
        rows = [g.reshape(len(g), -1).float() for g in gradients.values()]
        norms = torch.stack([row.norm(dim=1).to(rows[0].device) for row in rows]).norm(dim=0)
        if not (is_finite := norms.isfinite()).all():  # or one sample could spoil the sum
            rows, norms = [row[is_finite.to(row.device)] for row in rows], norms[is_finite]
        for name, row in zip(gradients, rows, strict=True):
            # Not under the user's autocast, whose rounding could lengthen a gradient.
            with torch.autocast(row.device.type, enabled=False):
                totals[name].view(-1).add_((1 / (norms + _SOFTNESS)).to(row) @ row)
    noise = turn.book()  # only now, so that an app that fails spends nothing
    for piece in (part for t in totals.values() for part in torch.split(t.view(-1), _AT_ONCE)):
        # In float64, so that the rounding to float32 wipes out the noise's last bits.
        normal = torch.special.ndtri(torch.from_numpy(secret_uniform(len(piece))))
        piece.copy_(piece.cpu() + noise * normal)
    torch.autograd.backward([*leaves.values()], [totals[n].to(p) for n, p in leaves.items()])
    return noise


class _Objective(nn.Module):
    def __init__(self, model: nn.Module, loss: LossOf) -> None:
        super().__init__()
        self.model, self._loss = model, loss

    def forward(self, batch: Any, is_alone: bool) -> Tensor:
        # Each sample's gradient is scaled to one length, so no count of targets is needed.
        return self._loss(self.model, batch, None, is_alone).mean.sum()


def _gradients(
    objective: _Objective, leaves: Tensors, samples: Iterator[Any], batch_size: int
) -> Iterator[Tensors]:
    """Yield gradients with an axis for the samples. No sample meets another in the model."""

    def loss(weights: Tensors, batch: Any, is_alone: bool = False) -> Any:
        # Copies, so that no sample leaves a trace in a buffer.
        buffers = {name: buffer.clone() for name, buffer in objective.named_buffers()}
        return functional_call(objective, (weights, buffers), (batch, is_alone))

    weights = {name: leaf.detach() for name, leaf in leaves.items()}
    together, size = vmap(grad(loss), (None, 0), randomness="different"), 1
    most = max(1, min(batch_size, _AT_ONCE // sum(map(torch.numel, leaves.values()))))
    # The first goes alone, where a misuse gets its own message.
    while group := list(islice(samples, size)):
        if size > 1:
            try:
                yield together(weights, default_collate(group))
                continue
            except Exception:  # noqa: BLE001 - what vmap cannot take, the loop can, or it will raise
                most = 1
        for batch in group:
            own = loss(leaves, batch, True)
            found = torch.autograd.grad(own, [*leaves.values()], materialize_grads=True)
            yield {name: one.to_dense()[None] for name, one in zip(leaves, found, strict=True)}
        size = most
