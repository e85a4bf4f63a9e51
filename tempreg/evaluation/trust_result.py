"""The result of `trust`: a finding for each source, built from the source filter's result."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

import numpy as np
from pydantic import BaseModel, ConfigDict
from rich.cells import cell_len, set_cell_size

from tempreg.data.categorical import CategoricalColumn
from tempreg.data.dataset import Dataset
from tempreg.data.rows import PeriodData
from tempreg.discrepancy.decisions import reports_majority_dropped
from tempreg.discrepancy.diagnosis import Diagnosis
from tempreg.discrepancy.source_filter import SourceFilterResult
from tempreg.formatting import format_count
from tempreg.result import Result, escape_control_characters
from tempreg.settings.evaluation import TrustOptions

_MAX_LISTED = 80
_MAX_EXPLAINED = 10
_MAX_TEXT_LENGTH = 100
_MAX_NAME_WIDTH = 40

type Verdict = Literal["trusted", "rejected", "unknown"]


class _FrozenModel(BaseModel):
    model_config = ConfigDict(frozen=True, defer_build=True)


class LabelGap(_FrozenModel):
    """A label that contributes to a source's distance from the trusted rows."""

    label: str
    gap: float
    """The part of a classifier's accuracy gap that comes from rows with this label."""
    share: float
    """The label's fraction of the source's rows."""
    trusted_share: float

    def __str__(self) -> str:
        return (
            f"{self.label!r} adds {self.gap:.2f} to the distance "
            f"({self.share:.0%} of its rows, {self.trusted_share:.0%} of trusted ones)"
        )


class SuspectRow(_FrozenModel):
    """A row whose label the trusted rows contradict."""

    row: str
    """The row's file and line, and the start of its text."""
    label: str
    expected: str

    def __str__(self) -> str:
        return f"{self.label!r}, looks like {self.expected!r}: {self.row}"


class SourceFinding(_FrozenModel):
    """The verdict on one source or period."""

    source: str
    rows: int
    score: float | None
    """From 0 to 1; higher is worse. See `TrustResult.by_distance`. None if unmeasurable."""
    trusted: bool
    """Whether its rows are kept, which they are unless `verdict` is rejected."""
    weight: float
    """The training weight of its rows: 0 or 1, or any value between with a reference."""
    pooled: bool
    """Whether it has too few rows for its own verdict, and shares that of all small sources."""
    reason: str | None
    """Why it is rejected, or why its verdict is unknown."""
    mix_only: bool = False
    """Whether only its label distribution differs."""
    labels: list[LabelGap] = []
    examples: list[SuspectRow] = []
    verdict: Verdict
    """unknown if it is kept although the evidence could not have exposed bad labels."""

    def to_table_row(self) -> dict[str, Any]:
        """Return a row of the output table."""
        lists: dict[str, list[Any]] = {"labels": self.labels, "examples": self.examples}
        return dict(self) | {name: " | ".join(map(str, items)) for name, items in lists.items()}


class TrustResult(Result):
    """The verdicts on the sources or the periods of a table."""

    judged: Literal["source", "period"]
    weighted: bool
    """Whether they were weighted by a reference set."""
    by_distance: bool
    """Whether a score is a distance, to the median other source or to the reference. If not, it
    is the expected minus the actual fraction of a source's labels that match the consensus."""
    sources: list[SourceFinding]
    note: str | None
    set_aside: int
    """The number of rejected input rows."""
    table: Path | str
    """A local path, or else a URL without secrets. So is `heatmap`."""
    heatmap: Path | str
    warnings: tuple[str, ...] = ()
    """Notes on values that were changed to fit the table's destination."""
    run_id: str

    @property
    def rejected(self) -> list[str]:
        """The names of the rejected sources."""
        return [finding.source for finding in self.sources if not finding.trusted]

    @property
    def unknown(self) -> list[str]:
        """The names of the sources that are kept for lack of evidence."""
        return [finding.source for finding in self.sources if finding.verdict == "unknown"]

    def summary(self) -> str:
        """Show the table, then the evidence against each rejected source."""
        listed = self._merge_pooled_findings()
        rejected = [finding for finding in listed if not finding.trusted]
        if self.judged == "source" or len(listed) > _MAX_LISTED:
            listed.sort(key=lambda finding: (finding.trusted, -(finding.score or 0)))
        width = max(
            len(self.judged), *(cell_len(_format_name(finding)) for finding in listed[:_MAX_LISTED])
        )
        baseline = "the reference rows" if self.weighted else f"the other {self.judged}s"
        meaning = (
            f"the distance from {baseline}: 0 is alike, and 1 is wholly unlike"
            if self.by_distance
            else "the share of rows whose labels the other sources contradict, beyond the usual"
        )
        is_urgent = reports_majority_dropped(self.note)
        lines = [
            *[f"{self.note}\n"] * is_urgent,
            f"{self.judged:<{width}}  {'rows':>9}  score  verdict",
            *(self._format_line(finding, width) for finding in listed[:_MAX_LISTED]),
            *_format_omitted_count(len(listed) - _MAX_LISTED),
            f"The score is {meaning}.",
            *(line for finding in rejected[:_MAX_EXPLAINED] for line in _explain_finding(finding)),
            *_format_omitted_count(len(rejected) - _MAX_EXPLAINED),
            "",
            *self._format_verdict_counts(),
            *filter(None, [None if is_urgent else self.note]),
        ]
        if self.set_aside:
            rejected_rows = format_count(self.set_aside, "unusable row")
            lines.append(f"Set aside {rejected_rows}, listed in the MLflow run.")
        return "\n".join([*lines, f"Wrote {self.table} and {self.heatmap}.", *self.warnings])

    def _format_verdict_counts(self) -> Iterator[str]:
        counts = Counter(finding.verdict for finding in self.sources)
        yield (
            f"Trusted {counts['trusted']:,} of {len(self.sources):,} {self.judged}s; "
            f"{counts['rejected']:,} rejected, {counts['unknown']:,} unknown."
        )
        causes = Counter(finding.reason for finding in self.sources if finding.verdict == "unknown")
        for cause, source_count in causes.most_common():
            yield f"  {source_count:,} unknown, and kept: {cause}."

    def _merge_pooled_findings(self) -> list[SourceFinding]:
        pooled = [finding for finding in self.sources if finding.pooled]
        merged_fields = {
            "source": f"({len(pooled):,} small sources)",
            "rows": sum(f.rows for f in pooled),
        }
        unpooled = [finding for finding in self.sources if not finding.pooled]
        return unpooled + [finding.model_copy(update=merged_fields) for finding in pooled[:1]]

    def _format_line(self, finding: SourceFinding, width: int) -> str:
        score = "-" if finding.score is None else f"{finding.score:.2f}"
        kept_verdict = f"weight {finding.weight:.2f}" if self.weighted else finding.verdict
        verdict = kept_verdict if finding.trusted else "REJECTED"
        name = set_cell_size(_format_name(finding), width)
        return f"{name}  {finding.rows:>9,}  {score:>5}  {verdict}"


def _format_name(finding: SourceFinding) -> str:
    """Format the source's name on one line, so that it cannot imitate a row of the table."""
    name = escape_control_characters(" ".join(finding.source.split())) or "(no name)"
    return name if len(name) <= _MAX_NAME_WIDTH else name[: _MAX_NAME_WIDTH - 3] + "..."


def _explain_finding(finding: SourceFinding) -> Iterator[str]:
    yield f"\n{_format_name(finding)}: {finding.reason}."
    if finding.mix_only:
        yield "  Only its mix of labels differs. If that is honest, use --compare matched."
    yield from (f"  label {gap}" for gap in finding.labels)
    yield from (f"  labelled {example}" for example in finding.examples)


def _format_omitted_count(omitted_count: int) -> list[str]:
    return [f"... and {omitted_count:,} more in the file"] * (omitted_count > 0)


def build_findings(
    filter_result: SourceFilterResult,
    diagnoses: Mapping[int, Diagnosis],
    sources: CategoricalColumn,
    labels: CategoricalColumn,
    spellings: Mapping[str, str],
    format_row: Callable[[int], str],
) -> list[SourceFinding]:
    """Return a finding for each source. Pooled sources share a score and a diagnosis."""
    label_spellings = [spellings[name] for name in filter_result.labels]

    def build_evidence(diagnosis: Diagnosis) -> dict[str, Any]:
        examples = [
            SuspectRow(
                row=format_row(row),
                label=spellings[labels.names[labels.codes[row]]],
                expected=label_spellings[code],
            )
            for row, code in diagnosis.examples.items()
        ]
        gaps = [
            LabelGap(**gap._asdict() | {"label": label_spellings[gap.label]})
            for gap in diagnosis.label_gaps
        ]
        return {"labels": gaps, "examples": examples, "mix_only": diagnosis.is_label_shift}

    evidence = {sample: build_evidence(diagnosis) for sample, diagnosis in diagnoses.items()}
    row_counts = np.bincount(sources.codes)
    weights = filter_result.weights
    scores = filter_result.scores.round(6)
    return [
        SourceFinding(
            source=sources.spellings[name],
            rows=row_counts[source],
            score=scores[source] if np.isfinite(scores[source]) else None,
            trusted=weights[source] > 0,
            weight=weights[source],
            pooled=filter_result.is_pooled[source],
            reason=filter_result.get_reason(source) or filter_result.get_unknown_cause(source),
            verdict=_get_verdict(filter_result, source, weights[source]),
            **evidence.get(filter_result.sample_indices[source], {}),
        )
        for source, name in enumerate(sources.names)
    ]


def _get_verdict(filter_result: SourceFilterResult, source: int, weight: float) -> Verdict:
    if not weight:
        return "rejected"
    return "unknown" if filter_result.get_unknown_cause(source) else "trusted"


def create_row_formatter(
    dataset: Dataset[TrustOptions], period_rows: Sequence[PeriodData]
) -> Callable[[int], str]:
    """Return a function that formats a row, by its index in the concatenated `period_rows`."""
    starts = np.cumsum([0, *map(len, period_rows)])

    def format_row(row_index: int) -> str:
        period_index = int(starts.searchsorted(row_index, "right")) - 1
        rows = period_rows[period_index]
        row = row_index - starts[period_index]
        file, line = dataset.get_row_location(rows.period, row)
        location = f"{Path(file).name} line {line}"
        if rows.features.texts is None:
            return location
        text = " ".join(rows.features.texts[row].split())
        return f"{location}: {text[:_MAX_TEXT_LENGTH]}{'...' * (len(text) > _MAX_TEXT_LENGTH)}"

    return format_row
