"""Learning from untrusted sources (Konstantinov, Frantar, Alistarh and Lampert, 2020).

Splits a clean table at random into sources and corrupts some. Measures the test error of five
methods against the share of corrupted sources and against the rows in a source, and logs it to
MLflow. The columns default to those of the News Category Dataset (Rishabh Misra, CC BY 4.0).
"""

import sys
from collections.abc import Iterator
from itertools import product
from pathlib import Path
from typing import Any

import pandas as pd
from matplotlib.figure import Figure
from matplotlib.ticker import NullLocator, PercentFormatter

from corruptions import CORRUPTIONS
from experiment import METHODS, Draw, read_pool
from experiment_options import Experiment
from tempreg.cli.parsing import DataPaths, command, create_application
from tempreg.cli.process import run_application
from tempreg.data.rows import PeriodData
from tempreg.errors import InputError
from tempreg.progress import track_progress
from tempreg.registry.mlflow.runs import Run, start_standalone_run
from tempreg.result import Result
from tempreg.settings.recipe import Recipe
from tempreg.settings.runtime import RuntimeOptions

AXES = {"percent": "Corrupted sources", "rows": "Rows in a source"}
STYLES = {"merge": "x-", "filtered": "o-", "weighted": "s-", "median": "^-", "oracle": "k--"}


class Errors(Result):
    """The mean test error of each method at each point."""

    means: list[dict[str, Any]]
    output: Path

    def summary(self) -> str:
        """Show the errors in percent."""
        table = pd.DataFrame(self.means).to_string(index=False, float_format="{:.1%}".format)
        return f"{table}\nWrote errors.csv and errors.png in {self.output}."


@command(Experiment, Recipe, RuntimeOptions)
def multi_source(*, data: DataPaths, output: str = "multi_source", **options: Any) -> Errors:
    """Run the multi-source experiment.

    Parameters
    ----------
    data
        Files, directories, globs or URLs.
    output
        The directory for errors.csv and errors.png.
    """
    plan = Experiment.from_options(options)
    runtime = RuntimeOptions.from_options(options)
    if unknown := set(plan.corruptions) - set(CORRUPTIONS):
        raise InputError(f"--corruptions {min(unknown)}: choose among {', '.join(CORRUPTIONS)}.")
    columns = {
        "label": "category",
        "time": "date",
        "text": () if "features" in options else "headline",
    }
    pool, recipe = read_pool(data, columns | options)
    if len(pool) < plan.rows_needed:
        raise InputError(
            f"The experiment needs {plan.rows_needed:,} rows, and there are {len(pool):,}. "
            "Give fewer --sources, or smaller --rows, --row-counts or --test-rows."
        )
    directory = Path(output).expanduser()
    directory.mkdir(parents=True, exist_ok=True)

    with start_standalone_run("multi_source", dict(plan) | dict(recipe)) as tracked:
        trials = pd.DataFrame(run_trials(pool, plan, recipe, runtime))
        means = (
            trials.groupby(["corruption", *AXES], sort=False)[list(METHODS)].mean().reset_index()
        )
        trials.to_csv(directory / "errors.csv", index=False)
        plot_curves(means, plan).savefig(directory / "errors.png")
        log_curves(tracked, means, plan, directory)
    return Errors(means=means.to_dict("records"), output=directory)


def run_trials(
    pool: PeriodData, plan: Experiment, recipe: Recipe, runtime: RuntimeOptions
) -> Iterator[dict[str, Any]]:
    """Yield every method's error in each trial."""
    trials = list(product(plan.corruptions or CORRUPTIONS, plan.points, range(plan.seeds)))
    with track_progress("Running trials", len(trials)) as advance:
        for name, (percent, rows), seed in trials:
            bad = round(plan.sources * percent / 100)
            trial = Draw.draw(
                pool, CORRUPTIONS[name], plan.sources, bad, rows, seed, plan.test_rows
            )
            errors = {key: method(trial, recipe, runtime) for key, method in METHODS.items()}
            yield {"corruption": name, "percent": percent, "rows": rows, "seed": seed} | errors
            advance(1)


def iterate_curves(
    means: pd.DataFrame, plan: Experiment
) -> Iterator[tuple[str, str, pd.DataFrame]]:
    """Yield each corruption's errors along each axis, with the other axis held fixed."""
    for name, table in means.groupby("corruption", sort=False):
        yield str(name), "percent", table[table["rows"] == plan.rows].sort_values("percent")
        yield str(name), "rows", table[table["percent"] == plan.percent].sort_values("rows")


def log_curves(tracked: Run, means: pd.DataFrame, plan: Experiment, directory: Path) -> None:
    """Log a child run for each curve, with its axis as the step."""
    for name, axis, table in iterate_curves(means, plan):
        with tracked.start_child_run(
            f"{name} by {axis}", {"corruption": name, "step": axis}
        ) as child:
            for _, point in table.iterrows():
                child.log_metrics({f"error_{m}": point[m] for m in METHODS}, step=point[axis])
    for file in ("errors.csv", "errors.png"):
        tracked.log_artifact(directory / file)


def plot_curves(means: pd.DataFrame, plan: Experiment) -> Figure:
    """Draw a row of two panels for each corruption."""
    count = means["corruption"].nunique()
    figure = Figure((9, 0.5 + 2.3 * count), layout="constrained")
    panels = figure.subplots(count, len(AXES), sharey=True, squeeze=False).flat
    for axes, (name, axis, table) in zip(panels, iterate_curves(means, plan), strict=True):
        for method, style in STYLES.items():
            axes.plot(table[axis], table[method], style, label=method, markersize=4)
        axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
        if axis == "rows":
            axes.set(xscale="log", xlabel=f"{AXES[axis]}, with {plan.percent}% corrupted")
            axes.xaxis.set_minor_locator(NullLocator())
        else:
            axes.set(xlabel=f"{AXES[axis]} (%), of {plan.rows:,} rows", ylabel=f"{name}: error")
        axes.set_xticks(table[axis], map(str, table[axis]))
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside upper center", ncols=5)
    return figure


if __name__ == "__main__":
    app = create_application("multi_source", "Learning from untrusted sources.")
    app.default(multi_source)
    sys.exit(run_application(app))
