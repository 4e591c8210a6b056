"""What a long run, many classes and a restart of all nodes cost the server."""

import logging
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np
from flwr.app import ArrayRecord, ConfigRecord, Context
from flwr.clientapp import ClientApp
from flwr.serverapp.strategy import FedAvg
from strategy_cost import TimedGrid

from flwr_kldselect import KLDSelect, label_source
from flwr_kldselect.sim.local_grid import LocalGrid

MODEL = ArrayRecord([np.zeros(1000)])


def measure_saving(path: Path) -> None:
    """Print the time from the end of one round's evaluation to the next plan, which is the save."""
    ended: list[float] = []
    saves: list[float] = []

    class Timed(TimedGrid):
        def get_node_ids(self) -> list[int]:
            if ended:
                saves.append(1000 * (time.process_time() - ended.pop()))
            return list(super().get_node_ids())

    KLDSelect(FedAvg(fraction_evaluate=0.0), settle_time=0).start(
        Timed(50),
        MODEL,
        5001,
        evaluate_fn=lambda number, _: ended.append(time.process_time()) if number else None,
        checkpoint=path,
    )
    for number in (50, 600, 5000):
        print(
            f"Saving by round {number:,}: {statistics.median(saves[number - 50 : number]):.1f} ms"
        )


def measure_size(path: Path) -> None:
    """Print the size of a checkpoint of 500 nodes that hold 20 of 50,000 classes each."""
    app = ClientApp()

    @label_source(app)
    def labels(context: Context) -> list[int]:
        return list(np.random.default_rng(context.node_id).integers(50_000, size=20))

    grid, strategy = LocalGrid(app), KLDSelect(selector="random", num_classes=50_000, settle_time=0)
    for node_id in range(2, 502):
        grid.add_node(node_id, {})
    strategy.configure_train(1, MODEL, ConfigRecord(), grid)
    strategy.save_checkpoint(path, MODEL)
    print(f"500 nodes x 50,000 classes: {path.stat().st_size / 1e6:.2f} MB")


def measure_restart(num_nodes: int) -> None:
    """Print the time of the two rounds in which all nodes get new ids, and lose their old ones."""
    grid, times = TimedGrid(num_nodes), []
    strategy, old_ids = KLDSelect(settle_time=0, max_queries=num_nodes), list(grid.contexts)
    for number in (1, 2, 3):
        for node_id in old_ids:
            if number == 2:
                grid.add_node(node_id + num_nodes, {"partition-id": node_id})
            elif number == 3:
                del grid.contexts[node_id]
        with grid.server_time(times):
            messages = strategy.configure_train(number, MODEL, ConfigRecord(), grid)
            strategy.aggregate_train(number, grid.send_and_receive(messages))
    restart = sum(times[1:])
    print(f"Restart of {num_nodes:,} nodes: {restart:,.0f} ms, {restart / times[0]:.1f} x round 1")


if __name__ == "__main__":
    logging.disable()
    with tempfile.TemporaryDirectory() as folder:
        measure_saving(Path(folder, "long.npz"))
        measure_size(Path(folder, "wide.npz"))
    for size in (1_000, 10_000, 100_000):
        measure_restart(size)
