"""A node's side of a secure sum: it keeps its update, and gives it to Flower's SecAgg+ alone."""

import math
from typing import Any

import numpy as np
from flwr.app import ArrayRecord, ConfigRecord, Context, Message
from flwr.client import Client, NumPyClient
from flwr.client.mod import secaggplus_mod
from flwr.clientapp import ClientApp
from flwr.common.secure_aggregation.secaggplus_constants import RECORD_KEY_CONFIGS, Key, Stage
from numpy.typing import NDArray

from flwr_kldselect import protocol, secagg
from flwr_kldselect.checks import brief
from flwr_kldselect.client.hooks import Handler
from flwr_kldselect.client.messages import amend_config, model_in
from flwr_kldselect.npy import views
from flwr_kldselect.protocol import SECURE_SUM, MisuseError


def secure_sum_mod(message: Message, context: Context, call_next: Handler) -> Message:
    """Let this node's updates leave only masked, for ``KLDSelect(secure_sum=True)``.

    Pass it first, as in ``ClientApp(mods=[secure_sum_mod, ...])``.
    """
    if not message.metadata.message_type.startswith("train"):
        return call_next(message, context)
    if is_a_stage(message):
        # A copy, since Flower's mod changes it.
        _check_stage(amend_config(message, RECORD_KEY_CONFIGS, {}))
        return ClientApp(_holder, mods=[secaggplus_mod])(message, context)
    # Taken out, so that label_source can tell that this mod is there.
    if not any(config.pop(SECURE_SUM, False) for config in message.content.config_records.values()):
        raise MisuseError("this node has secure_sum_mod: pass secure_sum=True to KLDSelect")
    model = views(model_in(message))
    reply = call_next(message, context)
    if reply.has_content():
        _hold_back(reply, model, context)
    return reply


def is_a_stage(message: Message) -> bool:
    """Tell whether a train message belongs to SecAgg+, and so asks for no training."""
    return RECORD_KEY_CONFIGS in message.content


def _hold_back(reply: Message, model: dict[str, NDArray[Any]], context: Context) -> None:
    """Move the arrays into the node's state, and leave their names and a coarse bound."""
    # The reference's statistics say nothing of the node's data.
    records = sorted(reply.content.array_records.keys() - {protocol.STATISTICS})
    places, parts = [], []
    for record in records:
        for name, array in sorted(reply.content.array_records[record].items()):
            values = array.numpy()
            if name not in model or values.shape != model[name].shape or np.iscomplexobj(values):
                raise MisuseError(f"a secure sum takes the model's real arrays, not {brief(name)}")
            base = 0 if record == protocol.GRADIENT else model[name]
            # A change is smaller than a weight, and so is rounded more finely.
            change = np.zeros(values.shape)
            parts.append(np.subtract(values, base, change, where=values != base, dtype=float))
            places.append((record, name))
        del reply.content[record]
    vector = np.concatenate([part.ravel() for part in parts])
    if not math.isfinite(largest := abs(vector).max()):
        raise ValueError("the update has values that are not finite")
    context.state[SECURE_SUM] = ArrayRecord([vector])
    reply.content[SECURE_SUM] = ConfigRecord({**protocol.encode_held(places, largest)})


def _check_stage(config: Any) -> None:
    """Refuse what Flower would obey, though it lifts the mask."""
    if config[Key.STAGE] == Stage.SETUP and (
        config[Key.THRESHOLD] < secagg.LEAST_NODES or config[Key.MOD_RANGE] != secagg.MODULUS
    ):
        raise MisuseError(f"a secure sum needs {secagg.LEAST_NODES} nodes, and whole masks")
    if config[Key.STAGE] == Stage.UNMASK:
        named = [*config[Key.ACTIVE_NODE_ID_LIST], *config[Key.DEAD_NODE_ID_LIST]]
        if len(set(named)) < len(named):
            raise MisuseError("the server has named a node twice, which would lift its masks")


class _Holder(NumPyClient):
    def __init__(self, context: Context) -> None:
        self._state = context.state

    def fit(self, parameters: object, config: Any) -> Any:
        # Only once: two sums with one node less would give that node's update away.
        [vector] = self._state.array_records.pop(SECURE_SUM).to_numpy_ndarrays()
        return [vector * float(config[SECURE_SUM])], 1, {}


def _holder(context: Context) -> Client:
    return _Holder(context).to_client()
