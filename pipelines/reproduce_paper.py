"""Reproduce "Temporal Robustness against Data Poisoning" (Wang and Feizi, 2023).

Runs the paper's 20 settings on the News Category Dataset (Rishabh Misra, CC BY 4.0), and prints
its Table 2 beside ours.
"""

import sys

from tempreg.cli.parsing import create_application
from tempreg.cli.process import run_application
from tempreg.evaluation.backtest.result import BacktestResult
from tempreg.evaluation.backtest.workflow import backtest
from tempreg.io.writers.destinations import OutputKind, resolve_destination
from tempreg.progress import show_progress

COVERAGES = (1, 3, 6, 9, 12)
SIZES = (6, 12, 18, 24)

PUBLISHED = {
    "all": (54.09, 53.77, 53.47, 53.43, 53.15),
    "WORLD NEWS": (59.00, 46.59, 36.79, 31.39, 25.56),
    "POLITICS": (62.13, 57.52, 55.36, 54.31, 53.96),
    "TRAVEL": (52.30, 56.65, 59.46, 61.63, 62.26),
    "COLLEGE": (42.30, 49.30, 51.68, 54.20, 57.28),
}
"""Table 2: the accuracy, in percent, of one head trained on the latest months."""


def reproduce(*, data: str, output: str = "paper") -> None:
    """Run the paper's benchmark.

    Parameters
    ----------
    data
        News_Category_Dataset_v3.json, or any table with its columns.
    output
        The directory for results.csv, report.html and table2.md.
    """
    with show_progress():
        outcome = backtest(
            data,
            output,
            text="headline",
            label="category",
            time="date",
            since="2012-02",
            start="2015-02",
            until="2017-12",
            encoder="FacebookAI/roberta-base",
            pooling="first",
            learner="adamw",
            coverage=COVERAGES,
            size=SIZES,
        )
    table = table_2(outcome)
    with resolve_destination(output, OutputKind.DIRECTORY).join("table2.md").open() as file:
        file.write(table.encode())
    print(outcome, table, sep="\n\n", end="")


def table_2(outcome: BacktestResult) -> str:
    """Return Table 2 in Markdown, with each published figure in brackets after ours."""
    scores = [score.by_label | {"all": score.accuracy} for score in outcome.undefended]
    rows = [["ours (paper)", *(f"coverage {n}" for n in COVERAGES)], ["---"] * (len(COVERAGES) + 1)]
    for name, published in PUBLISHED.items():
        reproduced = (100 * score.get(name, float("nan")) for score in scores)
        rows.append(
            [name, *(f"{a:.2f} ({b:.2f})" for a, b in zip(reproduced, published, strict=True))]
        )
    return "".join(f"| {' | '.join(row)} |\n" for row in rows)


if __name__ == "__main__":
    app = create_application("reproduce_paper", "Temporal robustness against data poisoning.")
    app.default(reproduce)
    sys.exit(run_application(app))
