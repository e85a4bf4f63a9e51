"""Replay history over a grid of settings, report on it, and recommend one."""

from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Unpack

from tempreg.data.dataset import read_dataset, read_labelled
from tempreg.encoders import pin
from tempreg.ensemble.label_votes import check_labels
from tempreg.errors import InputError
from tempreg.evaluation.backtest.current_model import CurrentPredictions
from tempreg.evaluation.backtest.plan import Timeline, resolve_period_range, validate_grid
from tempreg.evaluation.backtest.replay import replay_history
from tempreg.evaluation.backtest.report import write_report
from tempreg.evaluation.backtest.result import (
    REPORT_FILE,
    RESULTS_FILE,
    BacktestResult,
    write_results,
)
from tempreg.evaluation.backtest.selection import SelectedSetting
from tempreg.io.formats.in_memory import materialize_stream
from tempreg.io.reading import Data, format_locations
from tempreg.io.writers.destinations import Destination, OutputKind, resolve_destination
from tempreg.registry.mlflow.runs import Run, start_standalone_run
from tempreg.settings.base import ColumnNames
from tempreg.settings.commands import document_options, validate_options
from tempreg.settings.evaluation import BacktestGrid, BacktestPeriodOptions
from tempreg.settings.keywords import BacktestKeywords
from tempreg.settings.recipe import Recipe
from tempreg.settings.runtime import RuntimeOptions


@document_options("backtest")
def backtest(
    data: Data,
    output: str | Path = "backtest",
    *,
    reference: Data | None = None,
    text: ColumnNames | None = None,
    features: ColumnNames | None = None,
    label: str | None = None,
    time: str | None = None,
    **options: Unpack[BacktestKeywords],
) -> BacktestResult:
    """Predict each period from earlier ones only, under every setting of a grid.

    Parameters
    ----------
    data : path, list of paths or DataFrame
        Labelled, dated rows: files, directories, globs or URLs.
    output : path, default "backtest"
        The directory for ``results.csv`` and ``report.html``, local or in an object store.
    reference : path or DataFrame, optional
        Trusted rows. Each source is weighted by how much its rows resemble them.
    text, features : str or list of str, optional
        The columns to predict from: text, and numbers, categories or embeddings.
    label, time : str, optional
        The column of labels, and the column of dates or times that puts each row in a period.
    **options
        See docs/options.md, or ``help()`` on this function, which lists each one. `coverage`,
        `size`, `lag`, `learner`, `group_counts` and `want` take one value or a list.

    Returns
    -------
    BacktestResult
        The decision, the setting to deploy, and how each setting and the pooled baseline did.

    Examples
    --------
    >>> tempreg.backtest("tickets.csv", text="text", label="team", time="date", size=[6, 12])
    """
    explicit_options = validate_options(
        "backtest", options, text=text, features=features, label=label, time=time
    )
    directory = resolve_destination(output, OutputKind.DIRECTORY, inputs=[data, reference])
    grid = BacktestGrid.from_options(explicit_options)
    range_options = BacktestPeriodOptions.from_options(explicit_options)
    runtime = RuntimeOptions.from_options(explicit_options)
    requested = Recipe.from_options(explicit_options | {"coverage": None, "learner": None})
    requested.check_learner_options(*grid.learner)
    validate_grid(grid, requested)
    requested.check_reference(reference)
    if (column := grid.current_predictions) and requested.features_except is not None:
        excluded = dict.fromkeys([*requested.features_except, column])
        requested = requested.replace(features_except=excluded)
    data = materialize_stream(data)
    period_range = resolve_period_range(range_options, requested)
    dataset = read_dataset(data, requested, held_periods=period_range)
    timeline = Timeline.from_dataset(dataset, range_options, period_range)
    if grid.required_radii and len(timeline.test_periods) < 2:
        raise InputError(
            "--want needs two test periods, to choose on and to report on. Give an earlier --start."
        )
    recipe = pin(dataset.schema) if requested.text else dataset.schema
    check_labels(recipe, dataset.list_spellings(timeline.periods))
    reference_rows = None if reference is None else read_labelled(reference, recipe)
    if reference_rows and recipe.train_on_reference:
        timeline = timeline.exclude_reference(reference_rows, dataset)
    current = CurrentPredictions.from_column(data, column, dataset, timeline) if column else None

    deploy_options = requested.get_explicit_options()
    if grid.filter_periods:
        deploy_options["filter_periods"] = True
    if reference is not None:
        deploy_options["reference"] = _format_paths(reference)[0]
    test_range = {"start": str(timeline.test_periods[0]), "until": str(timeline.test_periods[-1])}
    learner_options = {"learner": grid.learner or (recipe.with_default_learner().learner,)}
    params = dict(recipe) | deploy_options | dict(grid) | dict(range_options) | test_range
    report_options = deploy_options | grid.get_explicit_options() | learner_options
    report_options |= range_options.get_explicit_options()
    if recipe.text:
        report_options["encoder"] = recipe.encoder
    with start_standalone_run("backtest", params | learner_options) as run:
        run.log_dataset(dataset)
        counts = replay_history(dataset, timeline, grid, recipe, runtime, reference_rows, current)
        selected = SelectedSetting.from_counts(counts, grid.metric)
        unused = requested.find_unused_options(selected.setting.recipe.learner)
        update_options = {key: value for key, value in deploy_options.items() if key not in unused}
        command = selected.format_update_command(_format_paths(data), update_options)
        result = BacktestResult.from_selection(selected, command, directory, run.id)
        with TemporaryDirectory() as staging:
            write_results(counts, result, Path(staging, RESULTS_FILE))
            write_report(selected, result, report_options, Path(staging, REPORT_FILE))
            for name in (RESULTS_FILE, REPORT_FILE):
                _publish_file(Path(staging, name), directory.join(name), run)
        _log_metrics(run, result)
    return result


def _publish_file(path: Path, destination: Destination, run: Run) -> None:
    with destination.open() as stream:
        stream.write(path.read_bytes())
    run.log_artifact(path)


def _log_metrics(run: Run, result: BacktestResult) -> None:
    shared_metrics = result.get_baseline_metrics()
    shared_metrics["biggest_class_accuracy"] = result.biggest_class_accuracy
    undefended = {(head.learner, head.coverage): head.accuracy for head in result.undefended}
    coverage_metrics = {
        f"undefended_coverage_{coverage}": accuracy
        for (learner, coverage), accuracy in undefended.items()
        if learner == result.undefended[0].learner
    }
    run.log_metrics(shared_metrics | coverage_metrics)
    for setting in result.settings:
        params = setting.model_dump(include={"coverage", "size", "lag", "learner", "source_groups"})
        metrics = setting.to_run_metrics() | shared_metrics
        metrics["undefended_accuracy"] = undefended[setting.learner, setting.coverage]
        with run.start_child_run(setting.name, params) as child:
            child.log_metrics(metrics)


def _format_paths(data: Data) -> list[str]:
    """Return the paths without any password, or a placeholder for rows that are in memory."""
    return format_locations(data) or ["DATA"]
