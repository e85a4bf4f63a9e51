"""Certifying a file of votes from any ensemble, in bounded memory."""

from collections.abc import Mapping
from contextlib import nullcontext
from itertools import compress
from pathlib import Path
from typing import Unpack

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from tempreg.certifier import AnyCertificates, certify, trust_set
from tempreg.certifier.matrix import VoteMatrix
from tempreg.ensemble.metrics import count_certified, is_correct
from tempreg.ensemble.predictions import PREDICTION
from tempreg.errors import InputError
from tempreg.evaluation.vote_files import VoteBatch, map_array, read_votes
from tempreg.formatting import POISONED_PERIODS_BY_THREAT, format_count, format_list
from tempreg.io.reading import create_no_rows_error
from tempreg.io.writers.destinations import resolve_destination
from tempreg.io.writers.table import open_table_writer
from tempreg.progress import track_progress
from tempreg.result import Result
from tempreg.settings.base import ALL_THREATS, TEMPORAL_THREATS
from tempreg.settings.commands import document_options, validate_options
from tempreg.settings.evaluation import CertifyOptions
from tempreg.settings.keywords import CertifyKeywords

_MAX_LISTED_RADII = 13


class CertifyResult(Result):
    """The result of `certify_file`."""

    rows: int
    heads: list[str]
    untrusted: list[str]
    """The heads that the filter kept from voting."""
    n_classes: int | None
    groups: int | None = None
    lost_sources: int = 0
    """The number of malicious sources that the three temporal radii also allow for."""
    has_truth: bool
    fractions: Mapping[str, list[float]]
    """By threat, the fraction of rows with radius 0, 1, ... and, with `has_truth`, correct."""
    output: Path | str | None
    warnings: tuple[str, ...] = ()

    def summary(self) -> str:
        """Describe the vote, and tabulate its curves."""
        labels = (
            f"{self.n_classes:,} declared labels"
            if self.n_classes
            else "no declared list of labels"
        )
        lines = [
            f"Certified {format_count(self.rows, 'row')} with {labels}.",
            f"{format_count(len(self.heads), 'head')}, oldest first: {format_list(self.heads)}.",
        ]
        if self.untrusted:
            lines.append(
                f"Not trusted, and so left out of the vote: {format_list(self.untrusted)}."
            )
        condition = "is right and survives" if self.has_truth else "survives"
        lines.append(f"Share of rows whose prediction {condition} this many poisoned periods.")
        meanings = (f"{name}, {POISONED_PERIODS_BY_THREAT[name]}" for name in TEMPORAL_THREATS)
        lines.append(f"Which periods: {'; '.join(meanings)}.")
        if self.lost_sources:
            lines.append(f"Each also allows for any {format_count(self.lost_sources, 'source')}.")
        if self.groups is not None:
            lines.append(
                f"The last column counts sources, of {format_count(self.groups, 'group')}, "
                "that are dishonest in every period."
            )
        lines.append(f"{'poisoned':>8}" + "".join(f"{threat:>11}" for threat in self.fractions))
        curves = self.fractions.values()
        radius_count = len(self.fractions[TEMPORAL_THREATS[0]])
        listed_radii = np.linspace(0, radius_count - 1, _MAX_LISTED_RADII).round().astype(int)
        for tau in np.unique(listed_radii):
            lines.append(f"{tau:>8}" + "".join(f"{curve[tau]:>11.1%}" for curve in curves))
        lines.append(f"Wrote {self.output}." if self.output else "Give --output to save each row.")
        return "\n".join([*lines, *self.warnings])


@document_options("certify")
def certify_file(
    votes: str | Path, output: str | Path | None = None, **options: Unpack[CertifyKeywords]
) -> CertifyResult:
    """Certify a file of votes, with a row for each prediction and a column for each head.

    Parameters
    ----------
    votes : path
        A .npy, Parquet or CSV file, oldest head first. A blank cell or -1 abstains.
    output : path or URL, optional
        A table for each row's prediction and certificates. It appears only when it is complete.
        Without it, only the summary is produced.
    **options
        See docs/options.md, or ``help()`` on this function, which lists each one.

    Examples
    --------
    >>> tempreg.certify_file("votes.csv", "certificates.csv", classes=10)
    """
    validate_options("certify", options)
    certify_options = CertifyOptions.from_options(options)
    source = Path(votes)
    destination = resolve_destination(output, inputs=[source]) if output else None
    threats = TEMPORAL_THREATS if certify_options.groups is None else ALL_THREATS
    columns = [f"certified_{threat}" for threat in threats]
    _validate_kept_columns(certify_options, columns)
    distances = None if certify_options.distances is None else map_array(certify_options.distances)
    threshold_option = certify_options.threshold
    threshold = (
        map_array(threshold_option) if isinstance(threshold_option, Path) else threshold_option
    )

    row_count = 0
    radius_counts = np.zeros((len(threats), 1), np.int64)
    batch = None
    with (
        open_table_writer(destination) if destination else nullcontext() as write,
        track_progress("Certifying", None) as advance,
    ):
        for batch in read_votes(source, certify_options):
            certificates = certify(
                VoteMatrix(batch.votes, first_row=row_count),
                certify_options.class_count,
                certify_options.coverage,
                certify_options.lag,
                groups=certify_options.groups,
                lost_sources=certify_options.lost_sources,
                distances=distances,
                threshold=threshold,
                threads=certify_options.threads,
            )
            if write:
                write(_build_table(batch, certificates, columns))
            radius_counts = _add_radius_counts(radius_counts, certificates, batch.true_labels)
            row_count += len(batch.votes)
            advance(len(batch.votes))
        if batch is None:
            raise create_no_rows_error(source)

    untrusted = []
    if distances is not None and threshold is not None:
        untrusted = list(compress(batch.heads, ~trust_set(distances, threshold)))
    return CertifyResult(
        rows=row_count,
        heads=list(batch.heads),
        untrusted=untrusted,
        n_classes=certify_options.class_count,
        groups=certify_options.groups,
        lost_sources=certify_options.lost_sources,
        has_truth=certify_options.truth is not None,
        fractions=dict(zip(threats, (radius_counts / max(row_count, 1)).tolist(), strict=True)),
        output=destination.location if destination else None,
        warnings=tuple(destination.warnings) if destination else (),
    )


def _validate_kept_columns(certify_options: CertifyOptions, columns: list[str]) -> None:
    for name in {PREDICTION, *columns}.intersection(certify_options.keep):
        raise InputError(f"The output has its own column {name!r}. Leave it out of --keep.")


def _build_table(batch: VoteBatch, certificates: AnyCertificates, columns: list[str]) -> pa.Table:
    radii = dict(zip(columns, certificates[1:], strict=True))
    predictions = batch.decode_winners(certificates.label)
    return pa.table(batch.kept_columns | {PREDICTION: predictions} | radii)


def _add_radius_counts(
    radius_counts: NDArray[np.int64],
    certificates: AnyCertificates,
    true_labels: NDArray[np.int32] | None,
) -> NDArray[np.int64]:
    """Add the predicted, or correct, rows of each minimum radius to `radius_counts`."""
    is_counted = (
        certificates.label >= 0 if true_labels is None else is_correct(certificates, true_labels)
    )
    max_radius = max(int(radius[is_counted].max(initial=0)) for radius in certificates[1:])
    radius_count = max(radius_counts.shape[1], max_radius + 1)
    total = count_certified(certificates, is_counted, radius_count)[:, 0]
    total[:, : radius_counts.shape[1]] += radius_counts
    return total
