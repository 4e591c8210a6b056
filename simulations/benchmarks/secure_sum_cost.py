"""A round's processor time and serialised bytes, in float32, rounded and under secure sums."""

import logging
import time
from collections import Counter

import numpy as np
from flwr.app import ArrayRecord, Context, Message
from flwr.clientapp import ClientApp
from flwr.common.serde import message_to_proto

from flwr_kldselect import (
    KLDSelect,
    OneStep,
    RoundReport,
    gradient_reply,
    label_source,
    secure_sum_mod,
)
from flwr_kldselect.sim.local_grid import LocalGrid

NODES, ROUNDS, SHAPES = 10, 3, [(250, 250)] * 16


class Metered(LocalGrid):
    """Adds up what the nodes spend, and what measuring it takes."""

    def __init__(self, app: ClientApp) -> None:
        super().__init__(app)
        self.spent = Counter[str]()

    def deliver(self, message: Message) -> Message | None:
        began = time.process_time()
        self.spent["down"] += message_to_proto(message).ByteSize()
        sent = time.process_time()
        reply = super().deliver(message)
        self.spent["node"] += time.process_time() - sent
        self.spent["up"] += message_to_proto(reply).ByteSize()
        self.spent["not the server"] += time.process_time() - began
        return reply


def measure(*, is_secure: bool = False, bits: int | None = None) -> str:
    """Return the figures for one round, as the cells of a row."""
    rng, app = np.random.default_rng(0), ClientApp(mods=[secure_sum_mod] * is_secure)
    arrays = [rng.standard_normal(shape, np.float32) for shape in SHAPES]
    label_source(app)(lambda context: [context.node_id] * 128)

    @app.train()
    def train(message: Message, context: Context) -> Message:
        return gradient_reply(message, arrays, 1.0, 128)

    grid = Metered(app)
    for node_id in range(2, 2 + NODES):
        grid.add_node(node_id, {})
    strategy = KLDSelect(
        OneStep(fraction_evaluate=0.0), secure_sum=is_secure, bits=bits, settle_time=0
    )
    ends = []

    def leave_out_round_1(report: RoundReport) -> None:
        """Its model is not rounded, since nobody knows yet which arrays are trained."""
        ends.append(time.process_time())
        if report.server_round == 1:
            grid.spent.clear()

    strategy.start(grid, ArrayRecord(arrays), 1 + ROUNDS, on_round=leave_out_round_1)
    server = (ends[-1] - ends[0] - grid.spent["not the server"]) / ROUNDS
    node, down, up = (grid.spent[key] / NODES / ROUNDS for key in ("node", "down", "up"))
    return f"{down / 1e6:.2f} | {up / 1e6:.2f} | {node:.2f} | {server:.2f}"


if __name__ == "__main__":
    logging.disable(logging.WARNING)
    print("| | MB down | MB up | A node's seconds | The server's seconds |")
    print("| --- | ---: | ---: | ---: | ---: |")
    print(f"| float32 | {measure(bits=32)} |\n| The default | {measure()} |")
    print(f"| Secure sums | {measure(is_secure=True)} |")
