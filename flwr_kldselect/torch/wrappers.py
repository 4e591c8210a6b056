"""Seeing through DataParallel, DistributedDataParallel and ``torch.compile``."""

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn

_PARALLEL = (nn.DataParallel, nn.parallel.DistributedDataParallel)


def unwrapped(model: nn.Module) -> nn.Module:
    while name := _inner_name(model):
        model = model.get_submodule(name)
    return model


def has_wrapper(model: nn.Module) -> bool:
    return any(map(_inner_name, model.modules()))


def plain_name(model: nn.Module, name: str) -> str:
    """Return the name that one of the model's arrays would have without any wrapper."""
    kept = []
    module: nn.Module | None = model
    for part in name.split("."):
        if module is None or part != _inner_name(module):
            kept.append(part)
        module = None if module is None else module._modules.get(part)
    return ".".join(kept)


@contextmanager
def wrappers_bypassed(model: nn.Module) -> Iterator[None]:
    """Run the model's own code in this thread, where its layers and its loss can be watched."""
    with ExitStack() as undo:
        for module in model.modules():
            if isinstance(module, _PARALLEL):
                undo.enter_context(forward_replaced(module, module.module))
        # Nothing is compiled unless the compiler is imported, which takes seconds.
        if "torch._dynamo" in sys.modules:
            undo.enter_context(torch.compiler.set_stance("force_eager"))
        yield


@contextmanager
def forward_replaced(module: nn.Module, forward: Callable[..., Any]) -> Iterator[None]:
    attributes = vars(module)
    former = attributes.get("forward")
    attributes["forward"] = forward
    try:
        yield
    finally:
        del attributes["forward"]
        if former is not None:
            attributes["forward"] = former


def _inner_name(module: nn.Module) -> str | None:
    """Return the name under which a wrapper holds its model, or None for any other module."""
    if isinstance(module, _PARALLEL):
        return "module"
    return "_orig_mod" if "_orig_mod" in module._modules else None
