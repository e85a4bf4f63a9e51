"""The entry points of the source filter, for one window or for any labelled rows."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import numpy as np
from numpy.typing import NDArray

from tempreg.data.categorical import CategoricalColumn
from tempreg.data.features import Features
from tempreg.data.rows import PeriodData
from tempreg.discrepancy.consensus.filtering import filter_by_consensus
from tempreg.discrepancy.consensus.predictions import SourceAnnotations
from tempreg.discrepancy.decisions import FilterDecisions, prepend_dropped_rows
from tempreg.discrepancy.determinism import use_deterministic_blas
from tempreg.discrepancy.pairwise.comparison import filter_by_majority, weight_by_reference
from tempreg.discrepancy.sample import Sample, hash_inputs
from tempreg.settings.filter import FilterOptions
from tempreg.settings.runtime import RuntimeOptions


@dataclass(frozen=True, eq=False)
class WindowFilterResult:
    """The training weights of a window's rows."""

    weights: NDArray[np.float64] | None = None
    """Shape (rows,); 0 drops a row. None keeps all, with equal weight."""
    dropped: Mapping[str, str] = field(default_factory=dict)
    """The reason for each dropped source."""
    note: str | None = None
    """A caveat on the whole window. See `reports_majority_dropped`."""


@dataclass(frozen=True, eq=False)
class SourceFilterResult:
    """The decision for each source. The distance-based filters pool the small sources."""

    samples: list[Sample]
    labels: list[str]
    """The normalised label for each of the samples' label codes."""
    sample_indices: NDArray[np.intp]
    """Shape (sources,): the index in `samples` of each source's rows."""
    is_pooled: NDArray[np.bool_]
    """Shape (sources,): whether it shares its sample with others."""
    decisions: FilterDecisions
    reference: Sample | None

    @property
    def weights(self) -> NDArray[np.float64]:
        """Shape (sources,): the weight of each of a source's rows."""
        return self.decisions.weights[self.sample_indices]

    @property
    def scores(self) -> NDArray[np.float64]:
        """Shape (sources,): the distance from the other sources, or from the reference."""
        return self.decisions.scores[self.sample_indices]

    def get_reason(self, source: int) -> str | None:
        """Return the reason why `source` was dropped, or None if it was kept."""
        reason = self.decisions.reasons.get(self.sample_indices[source])
        is_pooled = reason and self.is_pooled[source]
        return f"pooled with the other small sources; {reason}" if is_pooled else reason

    def get_unknown_cause(self, source: int) -> str | None:
        """Return why a source was kept without evidence that it is good, if it was."""
        return self.decisions.unknown.get(self.sample_indices[source])


def filter_sources(
    data: PeriodData,
    options: FilterOptions,
    runtime: RuntimeOptions,
    reference: PeriodData | None = None,
) -> WindowFilterResult:
    """Decide which sources to train on, from `data` alone. Its rows never cause an error.

    Without a `reference` of trusted, encoded rows, each source is compared with the others.
    With one, sources are weighted by their distance to it.
    """
    reference_columns = (reference.features, reference.labels) if reference else None
    with use_deterministic_blas():  # The lock also bounds memory to one window's matrices.
        result = evaluate_sources(
            data.features,
            data.labels,
            data.sources,
            options,
            runtime,
            reference_columns,
            contents=data.contents,
        )
    dropped = {
        data.sources.spellings[name]: reason
        for source, name in enumerate(data.sources.names)
        if (reason := result.get_reason(source))
    }
    weights = result.weights[data.sources.codes]
    return WindowFilterResult(
        None if (weights == 1).all() else weights, dropped, result.decisions.note
    )


def evaluate_sources(
    features: Features,
    labels: CategoricalColumn,
    sources: CategoricalColumn,
    options: FilterOptions,
    runtime: RuntimeOptions,
    reference: tuple[Features, CategoricalColumn] | None = None,
    *,
    periods: bool = False,
    contents: NDArray[np.void] | None = None,
) -> SourceFilterResult:
    """Evaluate each source by the consensus of the others, or by pairwise distances.

    With `periods`, the sources are periods: distances decide, with `period_tolerance`.
    `contents` are digests of the rows' inputs. Without them, equal features are the same input.
    """
    uses_distances = periods or reference is not None or options.source_filter == "pairwise"
    # A small source would be near all others, so small sources are pooled. Periods never are.
    min_row_count = options.min_source_rows if uses_distances and not periods else 0
    is_small = np.bincount(sources.codes) < min_row_count
    sample_indices = np.where(is_small, np.count_nonzero(~is_small), np.cumsum(~is_small) - 1)
    label_names = sorted({*labels.names, *(reference[1].names if reference else ())})
    all_rows = Sample.from_features(features, labels.remap_codes(label_names))
    samples = all_rows.split_by_group(sample_indices[sources.codes])
    reference_sample = None
    if reference:
        reference_sample = Sample.from_features(reference[0], reference[1].remap_codes(label_names))
    if reference_sample:
        decisions = weight_by_reference(samples, reference_sample, options, runtime, periods)
    elif uses_distances:
        has_pool = bool(is_small.any())
        decisions = filter_by_majority(samples, options, runtime, periods, has_pool)
    else:
        keys = hash_inputs(features) if contents is None else _truncate_digests(contents)
        annotations = SourceAnnotations.from_rows(features, labels.codes, sources.codes, keys)
        with use_deterministic_blas():
            spellings = [labels.spellings[name] for name in labels.names]
            decisions = filter_by_consensus(features, annotations, spellings, options)
    if not periods:
        dropped_count = sum(len(samples[index]) for index in decisions.reasons)
        note = prepend_dropped_rows(decisions.note, dropped_count, len(features))
        decisions = replace(decisions, note=note)
    is_pooled = is_small & (is_small.sum() > 1)
    return SourceFilterResult(
        samples, label_names, sample_indices, is_pooled, decisions, reference_sample
    )


def _truncate_digests(digests: NDArray[np.void]) -> NDArray[np.uint64]:
    return np.frombuffer(digests.tobytes(), "<u8")[::2]
