"""The plugin's logger, a child of Flower's so that it shares its handlers."""

import logging
from collections.abc import Sequence

logger = logging.getLogger("flwr.kldselect")


def listing(items: Sequence[object], limit: int = 10) -> str:
    """Return a short, comma-separated list for a log line."""
    shown = ", ".join(map(str, items[:limit])) or "none"
    return shown if len(items) <= limit else f"{shown} and {len(items) - limit} more"


def one_line(text: str, limit: int = 400) -> str:
    """Return the end of a node's error text, where the cause is, safe for a log."""
    flat = " ".join("".join(c if c.isprintable() else " " for c in text[-4 * limit :]).split())
    return flat if len(flat) <= limit else "..." + flat[-limit:]
