"""Writing the report on a folder of records."""

from pathlib import Path

from flwr_kldselect.files import slug
from flwr_kldselect.report.records import FINAL_ROUNDS, Line
from flwr_kldselect.report.summary import Cell, load_cells, summarise
from flwr_kldselect.report.tables import as_csv, tables

_LEGEND = f"""\
Accuracy is the mean of the last {FINAL_ROUNDS} rounds, ± its standard deviation over seeds.
Worst class is the lowest class accuracy in each of those rounds, averaged. Gain is in points
over FedAvg on the same seeds. Rounds and samples to FedAvg are taken at the first evaluation
whose mean over seeds reaches FedAvg's final accuracy. Clients and KL are means over rounds."""


def write_report(folder: Path, defaults: Line, *, with_plots: bool) -> tuple[list[Cell], int]:
    """Write ``report.md``, ``report.csv`` and ``plots/``. Return what ``load_cells`` does."""
    if not folder.is_dir():
        raise ValueError(f"there is no folder {folder}")
    cells, unfinished = load_cells(sorted(folder.rglob("seed-*.jsonl")), defaults)
    if not cells:
        raise ValueError(f"{folder} holds no finished run ({unfinished} unfinished)")
    sections = ["# Results", _LEGEND]
    for split, table in tables(cells).items():
        sections += [f"## {split}", table]
        if with_plots:
            from flwr_kldselect.report.plots import draw_all  # matplotlib is an extra

            (folder / "plots").mkdir(exist_ok=True)
            paths = draw_all([c for c in cells if c.split == split], folder / "plots" / slug(split))
            sections += [f"![{path.stem}](plots/{path.name})" for path in paths]
    (folder / "report.md").write_text("\n\n".join(sections) + "\n", encoding="utf-8")
    (folder / "report.csv").write_text(as_csv(summarise(cells)), encoding="utf-8")
    return cells, unfinished
