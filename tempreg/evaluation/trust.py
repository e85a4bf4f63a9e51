"""Evaluate the sources or periods of a table, explain the verdicts, and plot the distances."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Unpack

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from tempreg.data.categorical import CategoricalColumn
from tempreg.data.dataset import Dataset, read_dataset, read_labelled, read_undated
from tempreg.data.features import Features
from tempreg.data.limits import MAX_SOURCES
from tempreg.data.period import Period
from tempreg.data.rows import PeriodData
from tempreg.discrepancy.diagnosis import diagnose_samples
from tempreg.discrepancy.pairwise.comparison import compare_samples
from tempreg.discrepancy.pairwise.scorers import MAX_FIT_ROWS
from tempreg.discrepancy.source_filter import SourceFilterResult, evaluate_sources
from tempreg.encoders import Encoder, pin
from tempreg.encoders.cache import FeatureCache
from tempreg.errors import InputError
from tempreg.evaluation.charts import HEATMAP_SUFFIXES, MAX_LABELLED_SOURCES, render_heatmap
from tempreg.evaluation.trust_result import TrustResult, build_findings, create_row_formatter
from tempreg.io.reading import Data
from tempreg.io.writers.destinations import (
    TABLE_SUFFIXES,
    Destination,
    OutputKind,
    resolve_destination,
)
from tempreg.io.writers.table import open_table_writer
from tempreg.registry.mlflow.runs import Run, start_standalone_run
from tempreg.settings.base import ColumnNames
from tempreg.settings.commands import document_options, validate_options
from tempreg.settings.evaluation import TrustOptions
from tempreg.settings.keywords import TrustKeywords
from tempreg.settings.runtime import RuntimeOptions


@document_options("trust")
def trust(
    data: Data,
    *,
    reference: Data | None = None,
    output: str | Path = "trust.csv",
    heatmap: str | Path | None = None,
    text: ColumnNames | None = None,
    features: ColumnNames | None = None,
    label: str | None = None,
    time: str | None = None,
    **options: Unpack[TrustKeywords],
) -> TrustResult:
    """Find the sources whose labels the others contradict, or with `time` alone, outlier periods.

    Parameters
    ----------
    data : path, list of paths or DataFrame
        Labelled rows: files, directories, globs or URLs.
    reference : path or DataFrame, optional
        Trusted rows. Each source is weighted by how much its rows resemble them.
    output : path or URL, default "trust.csv"
        The table of sources. Its suffix selects the format.
    heatmap : path or URL, optional
        The heat map of their distances: .png, .svg or .pdf. By default a .png beside the table.
    text, features : str or list of str, optional
        The columns to predict from: text, and numbers, categories or embeddings.
    label, time : str, optional
        The column of labels, and the column of dates or times that puts each row in a period.
    **options
        See docs/options.md, or ``help()`` on this function, which lists each one.

    Returns
    -------
    TrustResult
        Each source's rows, score and verdict, and the evidence against the rejected ones.

    Examples
    --------
    >>> tempreg.trust("tickets.csv", text="text", label="team", source="vendor")
    """
    explicit_options = validate_options(
        "trust", options, text=text, features=features, label=label, time=time
    )
    requested = TrustOptions.from_options(explicit_options)
    runtime = RuntimeOptions.from_options(explicit_options)
    table, image_file = _resolve_destinations(output, heatmap, [data, reference])
    dataset = _read_input(data, requested)
    periods = _select_periods(dataset)
    is_by_period = requested.source is None
    reference_data = None if reference is None else read_labelled(reference, dataset.schema)
    settings = pin(dataset.schema) if requested.text else dataset.schema

    params = dict(settings, reference=reference if isinstance(reference, str | Path) else None)
    with open_table_writer(table) as write, start_standalone_run("trust", params) as run:
        run.log_dataset(dataset)
        cache = FeatureCache(Encoder(settings, runtime))
        period_rows = [dataset[period] for period in periods]
        encoded_features = Features.join([rows.features for rows in cache.encode_all(period_rows)])
        labels = CategoricalColumn.join([rows.labels for rows in period_rows])
        if is_by_period:
            sources = _use_periods_as_sources(period_rows)
        else:
            sources = CategoricalColumn.join([rows.sources for rows in period_rows])
        reference_rows = None
        spellings = dict(labels.spellings)
        if reference_data:
            reference_rows = (cache.encode(reference_data).features, reference_data.labels)
            spellings = {**reference_data.labels.spellings, **spellings}

        filter_result = evaluate_sources(
            encoded_features,
            labels,
            sources,
            settings,
            runtime,
            reference_rows,
            periods=is_by_period,
            contents=np.concatenate([rows.contents for rows in period_rows]),
        )
        diagnoses = diagnose_samples(filter_result, settings, runtime, is_by_period)
        format_row = create_row_formatter(dataset, period_rows)
        findings = build_findings(filter_result, diagnoses, sources, labels, spellings, format_row)
        verdicts = pa.Table.from_pylist([finding.to_table_row() for finding in findings])
        write(verdicts)
        image = _render_distances(filter_result, sources, settings, runtime, image_file.suffix)
        with image_file.open() as stream:
            stream.write(image)
        counts = Counter(finding.verdict for finding in findings)
        run.log_metrics(
            {"sources": len(findings), "rejected": counts["rejected"], "unknown": counts["unknown"]}
        )
        _log_outputs(run, verdicts, table, image, image_file)
    return TrustResult(
        judged="period" if is_by_period else "source",
        weighted=reference_data is not None,
        by_distance=filter_result.decisions.comparison is not None,
        sources=findings,
        note=filter_result.decisions.note,
        set_aside=len(dataset.rejected_rows),
        table=table.location,
        heatmap=image_file.location,
        warnings=tuple(table.warnings),
        run_id=run.id,
    )


def _log_outputs(
    run: Run, verdicts: pa.Table, table: Destination, image: bytes, image_file: Destination
) -> None:
    """Log both outputs, without the table's examples: those quote text, which is never stored."""
    table_name = Path(table.name).name if table.suffix in TABLE_SUFFIXES else "trust.csv"
    with TemporaryDirectory() as directory:
        with open_table_writer(table_path := Path(directory, table_name)) as write:
            write(verdicts.drop_columns("examples"))
        run.log_artifact(table_path)
        image_path = Path(directory, Path(image_file.name).name)
        image_path.write_bytes(image)
        run.log_artifact(image_path)


def _read_input(data: Data, requested: TrustOptions) -> Dataset[TrustOptions]:
    if requested.time is not None:
        return read_dataset(data, requested)
    if requested.source is None:
        raise InputError("Name the column of sources with --source, or judge periods with --time.")
    if requested.since or requested.until:
        raise InputError("--since and --until need the column of times. Name it with --time.")
    return read_undated(data, requested)


def _select_periods(dataset: Dataset[TrustOptions]) -> list[Period]:
    settings = dataset.schema
    dataset_periods = list(dataset.counts)
    first = Period.parse(settings.since, settings.period) if settings.since else dataset_periods[0]
    last = Period.parse(settings.until, settings.period) if settings.until else dataset_periods[-1]
    periods = [period for period in dataset_periods if first <= period <= last]
    if not periods:
        raise InputError(
            f"No rows lie in {first}..{last}. Choose --since and --until within "
            f"{dataset_periods[0]}..{dataset_periods[-1]}."
        )
    if settings.source is None:
        count = len(periods)
        remedy = "Choose a longer --period, or give --since."
    else:
        count = len({name for period in periods for name in dataset[period].sources.names})
        remedy = "Give --source a coarser column, or give --since."
    if count > MAX_SOURCES:
        noun = "periods" if settings.source is None else "sources"
        raise InputError(
            f"{count:,} {noun} are too many to compare; the limit is {MAX_SOURCES:,}. {remedy}"
        )
    return periods


def _resolve_destinations(
    output: str | Path, heatmap: str | Path | None, inputs: Sequence[object]
) -> tuple[Destination, Destination]:
    """Return the destinations of the table and the heat map. Raise if one cannot be written."""
    table = resolve_destination(output, inputs=inputs)
    path = heatmap or ("trust.png" if table.database else table.with_suffix(".png"))
    image = resolve_destination(path, OutputKind.FILE, inputs=inputs, suffixes=HEATMAP_SUFFIXES)
    return table, image


def _use_periods_as_sources(period_rows: list[PeriodData]) -> CategoricalColumn:
    """Return a source column that holds each row's period."""
    names = tuple(str(rows.period) for rows in period_rows)
    codes = np.repeat(np.arange(len(names), dtype=np.int32), list(map(len, period_rows)))
    return CategoricalColumn(names, codes, {name: name for name in names})


def _render_distances(
    filter_result: SourceFilterResult,
    sources: CategoricalColumn,
    settings: TrustOptions,
    runtime: RuntimeOptions,
    suffix: str,
) -> bytes:
    decisions = filter_result.decisions
    names = [""] * len(filter_result.samples)
    for name, sample in zip(sources.names, filter_result.sample_indices, strict=True):
        names[sample] = sources.spellings[name]
    if filter_result.is_pooled.any():
        names[-1] = f"({filter_result.is_pooled.sum():,} small sources)"
    is_trusted = decisions.weights > 0
    indices = np.arange(len(names))
    if decisions.comparison is None:
        # The verdicts needed no distances, and those of all pairs would take far longer.
        row_counts = np.array([len(sample) for sample in filter_result.samples])
        indices = _select_largest_sources(row_counts, is_trusted)
        samples = [filter_result.samples[index].subsample_rows(MAX_FIT_ROWS) for index in indices]
        pairwise = compare_samples(samples, settings, runtime)
    elif filter_result.reference:  # Weighting measures each source against the reference alone.
        pairwise = compare_samples(filter_result.samples, settings, runtime)
    else:
        pairwise = decisions.comparison
    plotted_names = [names[index] for index in indices]
    return render_heatmap(
        pairwise.distances, plotted_names, is_trusted[indices], suffix, len(names)
    )


def _select_largest_sources(
    row_counts: NDArray[np.intp], is_trusted: NDArray[np.bool_]
) -> NDArray[np.intp]:
    """Select up to `MAX_LABELLED_SOURCES` large sources, alternating trusted and rejected ones."""
    order = np.argsort(-row_counts, kind="stable")
    ranks = np.where(is_trusted[order], is_trusted[order].cumsum(), (~is_trusted[order]).cumsum())
    return np.sort(order[np.argsort(ranks, kind="stable")[:MAX_LABELLED_SOURCES]])
