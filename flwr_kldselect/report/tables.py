"""The summary's figures, as CSV and Markdown."""

import csv
import io

from flwr_kldselect.report.summary import Cell, Row, summarise


def as_csv(rows: list[Row]) -> str:
    """Return all rows as CSV."""
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(vars(rows[0]))
    writer.writerows(
        [round(v, 4) if isinstance(v, float) else v for v in vars(r).values()] for r in rows
    )
    return text.getvalue()


def tables(cells: list[Cell]) -> dict[str, str]:
    """Return each split's table in Markdown."""
    rows = summarise(cells)
    return {c.split: _as_markdown([row for row in rows if row.split == c.split]) for c in cells}


def _as_markdown(rows: list[Row]) -> str:
    """Return one table for the rows of one split, aligned to be read as plain text too."""
    table = [
        [
            "Method",
            "Seeds",
            "Accuracy %",
            "Gain",
            "Worst class %",
            "Rounds to FedAvg",
            "Samples to FedAvg",
            "Samples",
            "Clients",
            "KL",
        ]
    ]
    table += [
        [
            row.method.replace("|", "\\|"),
            str(row.seeds),
            f"{row.accuracy:.1f}"
            + ("" if row.accuracy_sd is None else f" ± {row.accuracy_sd:.1f}"),
            _shown(row.gain, "+z.1f"),
            f"{row.worst_class:.1f}",
            _shown(row.rounds_to_baseline, "d"),
            _shown(row.samples_to_baseline, ",.0f"),
            f"{row.samples:,.0f}",
            f"{row.clients_per_round:.1f}",
            f"{row.mean_kld:.3f}",
        ]
        for row in rows
    ]
    widths = [max(3, *map(len, column)) for column in zip(*table, strict=True)]
    table.insert(1, ["-" * widths[0], *("-" * (width - 1) + ":" for width in widths[1:])])
    return "\n".join(
        "| " + " | ".join([line[0].ljust(widths[0]), *map(str.rjust, line[1:], widths[1:])]) + " |"
        for line in table
    )


def _shown(value: float | None, style: str) -> str:
    return "-" if value is None else format(value, style)
