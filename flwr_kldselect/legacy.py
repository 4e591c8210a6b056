"""The plugin for ``flwr.server.strategy`` and ``NumPyClient``, as SecAgg+ needs."""

from collections.abc import Hashable, Mapping, Sequence

from flwr.app import Context
from flwr.common import Scalar

from flwr_kldselect import protocol
from flwr_kldselect.client.histogram import node_histogram
from flwr_kldselect.client.labels import Labels
from flwr_kldselect.flower.legacy import KLDSelect
from flwr_kldselect.optimisers.legacy import ServerMuon, ServerShampoo

__all__ = ["KLDSelect", "ServerMuon", "ServerShampoo", "histogram_properties"]


def histogram_properties(
    config: Mapping[str, Scalar],
    labels: Labels,
    context: Context,
    *,
    classes: Sequence[Hashable] | None = None,
) -> dict[str, Scalar]:
    """Return what ``NumPyClient.get_properties`` should answer the pre-round with.

    Parameters
    ----------
    config : mapping
        The config that ``get_properties`` got. If it is not this plugin's query,
        the result is empty.
    labels, classes
        As for ``QuotaSampler``.
    context : Context
        The one that ``client_fn`` got. It gives the node's key and privacy settings.
    """
    if not protocol.is_query(config):
        return {}
    histogram = node_histogram(labels, context, classes, protocol.decode_query(config))
    return protocol.as_scalars(protocol.encode_histogram(histogram))
