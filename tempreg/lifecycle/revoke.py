"""`revoke`: withdraw poisoned rows, and report the affected versions and predictions."""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any, Unpack

import numpy as np
from numpy.typing import NDArray

from tempreg.data.digests import digest_texts
from tempreg.data.groups import get_digest_groups
from tempreg.data.period import Period, parse_periods
from tempreg.errors import InputError, format_suggestions
from tempreg.formatting import RESTART_NOTICE, format_count, format_list, format_timestamp
from tempreg.io.normalization import normalize_label
from tempreg.io.reading import Data
from tempreg.io.writers.destinations import Destination, resolve_destination
from tempreg.lifecycle.deletion.rows import (
    RowSearch,
    search_rows,
    store_remaining_rows,
    withdraw_rows,
)
from tempreg.lifecycle.deletion.source_names import omit_dropped_sources
from tempreg.lifecycle.ingestion.storage import RowHistory
from tempreg.lifecycle.predict import load_predictor, write_predictions
from tempreg.lifecycle.results import Challenger
from tempreg.lifecycle.update import redeploy
from tempreg.registry.model import ModelHandle, open_model, retry_on_conflict
from tempreg.registry.predictor import Predictor
from tempreg.registry.publishing import describe_published_copies
from tempreg.registry.records.base import Record
from tempreg.registry.records.row_digests import RowSet, is_in
from tempreg.registry.records.state import CHAMPION, REPLACED, State
from tempreg.result import Result
from tempreg.settings.base import ensure_list
from tempreg.settings.commands import document_options, validate_options
from tempreg.settings.dataset import DecodingOptions
from tempreg.settings.keywords import RevokeKeywords
from tempreg.settings.prediction import PredictOptions


class AffectedDeployment(Record):
    """A deployment that used revoked heads."""

    version: int
    reigns: tuple[tuple[datetime, datetime | None], ...]
    """The start and end of each interval in which it was the champion. None means now."""
    in_mlflow: bool = False
    """Whether it was promoted manually in MLflow. A start is then the time of detection."""
    aliases: tuple[str, ...] = ()
    """Every alias that still points at it in MLflow, including user-defined ones."""

    def format_line(self) -> str:
        """Format the intervals in which it was the champion."""
        intervals = (
            f"{format_timestamp(start)} to {format_timestamp(end) if end else 'now'}"
            for start, end in self.reigns
        )
        description = (
            f"champion from {format_list(intervals)}" if self.reigns else "never the champion"
        )
        if self.in_mlflow:
            description += " (it was chosen in MLflow, so it may have served earlier)"
        return f"  version {self.version}: {description}"


class PredictionAudit(Record):
    """The number of predictions that the revoked heads could and could not have changed."""

    version: int
    output: Path | str
    could_have_changed: int
    provably_unchanged: int
    warnings: tuple[str, ...] = ()


class Revocation(Result):
    """The result of `revoke`, or its plan if `dry_run`."""

    name: str
    dry_run: bool = False
    scope: str = ""
    """A description of the revoked sources and periods."""
    row_counts: Mapping[str, int] = {}
    """The number of rows removed from each period."""
    late_row_periods: tuple[str, ...] = ()
    """Later periods that keep late rows of the sources, which may be dated in a revoked period."""
    heads: tuple[int, ...]
    head_aliases: Mapping[str, int] = {}
    """The user-defined aliases that point at `heads`."""
    deployments: tuple[AffectedDeployment, ...]
    published: tuple[str, ...] = ()
    """The copies that `publish` made of affected deployments. They are not changed."""
    challenger: Challenger | None
    """None in a dry run."""
    champion_affected: bool
    hold: str | None = None
    audit: PredictionAudit | None

    @property
    def ok(self) -> bool:
        """False while the champion is affected, except in a dry run."""
        return self.dry_run or not self.champion_affected

    def summary(self) -> str:
        """List the affected versions and the next command to run."""
        return "\n".join([*self._format_changes(), *self._format_copies(), self._format_advice()])

    def _format_changes(self) -> Iterator[str]:
        verb = "Would revoke" if self.dry_run else "Revoked"
        row_count = format_count(sum(self.row_counts.values()), "row")
        yield f"{verb} {self.scope}: {row_count} in {format_count(len(self.row_counts), 'period')}."
        noun = "versions" if len(self.heads) > 1 else "version"
        versions = f" ({noun} {format_list(self.heads)})" if self.heads else ""
        deployments = format_count(len(self.deployments), "deployment")
        yield f"{verb} {format_count(len(self.heads), 'head')}{versions}, used by {deployments}."
        yield from (deployment.format_line() for deployment in self.deployments)
        if self.late_row_periods:
            yield (
                "Warning: late rows of these sources count in "
                f"{format_list(self.late_row_periods)}, where they arrived, and their dates are "
                "not stored. Add those to --periods if the rows may be dated in a revoked period."
            )
        if self.challenger:
            yield from self.challenger.format_lines()
        if audit := self.audit:
            yield (
                f"Of version {audit.version}'s predictions, {audit.could_have_changed:,} could "
                f"have been changed and {audit.provably_unchanged:,} provably were not. "
                f"See {audit.output}."
            )
            yield from audit.warnings

    def _format_copies(self) -> Iterator[str]:
        aliases = [
            (self.name, alias, deployment.version)
            for deployment in self.deployments
            for alias in deployment.aliases
        ]
        aliases += [(f"{self.name}_heads", *item) for item in self.head_aliases.items()]
        for model, alias, version in aliases:
            is_covered_by_advice = self.dry_run or (alias, model) == (CHAMPION, self.name)
            remedy = "" if is_covered_by_advice else " Move or delete it."
            yield f"The alias {model}@{alias} points at the affected version {version}.{remedy}"
        if self.published:
            yield (
                f"These published copies are affected: {', '.join(self.published)}. Once the "
                f"champion is clean, run 'tempreg publish {self.name}' again for each of them."
            )

    def _format_advice(self) -> str:
        if self.challenger is None:
            return (
                f"The champion would {'' if self.champion_affected else 'not '}be affected. The "
                "model has not changed. To revoke, rerun without --dry-run; that cannot be undone."
            )
        if not self.champion_affected:
            notice = f" {RESTART_NOTICE}" if self.deployments else ""
            return f"The champion is not affected.{notice}"
        if self.hold is not None:
            return (
                f"The champion is affected, and promotion is held ({self.hold}). Run 'tempreg "
                f"rollback {self.name} --release' and 'tempreg promote {self.name}'. "
                f"{RESTART_NOTICE}"
            )
        return (
            f"The champion is affected. To replace it with version {self.challenger.version}, "
            f"run 'tempreg promote {self.name}'. {RESTART_NOTICE}"
        )


@dataclass(frozen=True)
class _RevocationPlan:
    state: State
    """The state after the revocation."""
    digests: set[str]
    """The digests of the row sets that contain revoked rows."""
    scope: str
    row_counts: Mapping[str, int]
    search: RowSearch | None = None
    """The rows of the revoked sources, if any were named."""


@document_options("revoke")
def revoke(
    name: str,
    periods: Any = (),
    *,
    reason: str,
    source: Any = (),
    data: Data | None = None,
    output: str | Path | None = None,
    version: int | str = CHAMPION,
    dry_run: bool = False,
    **options: Unpack[RevokeKeywords],
) -> Revocation:
    """Permanently withdraw the rows of periods or sources, and build a challenger without them.

    Parameters
    ----------
    name : str
        The name of the registered model.
    periods : str or list of str, optional
        Periods and ranges, such as 2017-03..2017-05,2017-09.
    reason : str
        The reason to record in the model's history.
    source : str or list of str, optional
        Sources to ban in all past and future periods. With `periods`, only their rows in those
        periods are revoked, and no source is banned.
    data : path, list of paths or DataFrame, optional
        Rows whose predictions by `version` are to be checked.
    output : path or URL, optional
        Where to write those rows, with their predictions and ``could_have_changed``.
    version : int or str, default "champion"
        A deployment's version number or alias.
    dry_run : bool, default False
        Only report what would be revoked. The model does not change, but `output` is written.
    **options
        See docs/options.md, or ``help()`` on this function, which lists each one.

    Examples
    --------
    >>> tempreg.revoke("tickets", "2024-03..2024-05", reason="spam campaign")
    """
    validate_options("revoke", options)
    decoding = DecodingOptions.from_options(options)
    period_ranges = ",".join(map(str, ensure_list(periods)))
    sources = list(map(str, ensure_list(source)))
    if not (period_ranges or sources) or not reason.strip():
        raise InputError("revoke requires --periods or --source, and a non-empty --reason.")
    if (data is None) != (output is None):
        raise InputError("To check predictions, give both --data and --output.")
    destination = None if output is None else resolve_destination(output, inputs=[data])
    params = {"periods": period_ranges or None, "source": sources, "reason": reason, **options}
    with open_model(name, "revoke", params) as model:
        period_unit = model.state.pinned.recipe.period
        revoked_periods = parse_periods(period_ranges, period_unit) if period_ranges else []
        audited_version = destination and model.resolve_version(version).number
        run_step = _plan_revocation if dry_run else _record_revocation
        plan = run_step(model, revoked_periods, sources, reason)
        heads = model.heads.find_trained_on(plan.digests)
        deployments = model.deployments.find_trained_on(plan.digests)
        challenger = None
        if not dry_run:
            for store, versions in ((model.heads, heads), (model.deployments, deployments)):
                for affected in versions:
                    store.version_store.set_tag(affected, "revoked", reason)
            challenger = redeploy(model, None).deployment
        state = plan.state if dry_run else model.state
        aliases = model.deployments.version_store.get_aliases()
        head_aliases = model.heads.version_store.get_aliases()
        head_numbers = tuple(head.number for head in heads)
        unlisted_digests = plan.search.unlisted_digests if plan.search else set()
        audit = None
        if data is not None and destination and audited_version:
            audit = _audit_predictions(model, state, audited_version, data, destination, decoding)
        result = Revocation(
            name=name,
            dry_run=dry_run,
            scope=plan.scope,
            row_counts=plan.row_counts,
            late_row_periods=_find_late_row_periods(model, state, revoked_periods, sources),
            heads=head_numbers,
            head_aliases={
                alias: number for alias, number in head_aliases.items() if number in head_numbers
            },
            deployments=tuple(
                _describe_affected_deployment(state, deployment.number, aliases)
                for deployment in deployments
            ),
            published=describe_published_copies(model.event_log, plan.digests | unlisted_digests),
            challenger=challenger,
            champion_affected=_is_champion_affected(model, state, aliases.get(CHAMPION)),
            hold=state.hold_reason,
            audit=audit,
        )
        if challenger:
            redacted = result.model_copy(update={"challenger": omit_dropped_sources(challenger)})
            model.run.log_text(str(redacted), "summary.txt")
        return result


@retry_on_conflict
def _record_revocation(
    model: ModelHandle, periods: list[Period], sources: list[str], reason: str
) -> _RevocationPlan:
    plan = _plan_revocation(model, periods, sources, reason)
    if plan.search:
        store_remaining_rows(model, plan.search)
    model.append_event("revoke", f"Revoked {plan.scope}: {reason}", plan.state, reason=reason)
    return plan


def _plan_revocation(
    model: ModelHandle, periods: list[Period], sources: list[str], reason: str
) -> _RevocationPlan:
    """Compute the state after a revocation. Writes nothing."""
    state = model.state
    if unsealed_periods := [period for period in periods if period > state.last_sealed_period + 1]:
        raise InputError(
            f"{unsealed_periods[0]} is not sealed: {model.name} is trained until {state.until}."
        )
    period_names = list(map(str, periods))
    source_reasons = dict.fromkeys(map(normalize_label, sources), reason)
    search = _search_sources(model, list(source_reasons), periods) if sources else None
    if search is None:
        scope = format_list(period_names)
        seals = [state.seals[name] for name in period_names if name in state.seals]
        digests = {digest for seal in seals for digest in (*seal.previous_digests, seal.digest)}
        revoked = {**dict.fromkeys(period_names, reason), **state.revoked}
        state = state.withdraw_digests(digests, "revoked").replace(revoked=revoked)
    elif periods:
        scope = f"the rows of {format_list(sources)} in {format_list(period_names)}"
        digests = search.digests
        revoked_sources = dict(state.revoked_sources)
        for name in period_names:
            revoked_sources[name] = {**source_reasons, **revoked_sources.get(name, {})}
        state = withdraw_rows(state, search, "source_revoked")
        state = state.replace(revoked_sources=revoked_sources)
    else:
        scope = f"the rows of {format_list(sources)} in every period, past and to come"
        digests = search.digests
        state = withdraw_rows(state, search, "banned")
        state = state.replace(banned={**source_reasons, **state.banned})
    removed_counts = Counter(_count_usable_rows(model.state)) - Counter(_count_usable_rows(state))
    return _RevocationPlan(state, digests, scope, dict(sorted(removed_counts.items())), search)


def _count_usable_rows(state: State) -> dict[str, int]:
    return {name: seal.row_count for name, seal in state.seals.items() if name not in state.revoked}


def _search_sources(
    model: ModelHandle, sources: Sequence[str], periods: Collection[Period]
) -> RowSearch:
    """Find the rows of the normalised `sources` in `periods`, or in all if `periods` is empty."""
    if model.state.pinned.recipe.source is None:
        raise InputError(f"{model.name} was trained without --source. Revoke periods instead.")
    if "" in sources:
        raise InputError("--source must not be empty.")
    source_digests = digest_texts(sources)
    source_exists = np.array([source in model.state.banned for source in sources])

    def select_rows(period: Period | None, rows: RowSet) -> NDArray[np.bool_]:
        is_from_sources = is_in(rows.sources, source_digests)
        source_exists[is_in(source_digests, rows.sources[is_from_sources])] = True
        return is_from_sources & (not periods or period in periods)

    search = search_rows(model, select_rows)
    if not source_exists.all():
        unknown = sources[int(source_exists.argmin())]
        stored = map(model.feature_store.read_rows, model.feature_store.list_versions(("period",)))
        hint = format_suggestions(unknown, {name for data in stored for name in data.sources.names})
        raise InputError(f"No sealed row of {model.name} has the source {unknown!r}.{hint}")
    return search


def _find_late_row_periods(
    model: ModelHandle, state: State, periods: list[Period], sources: list[str]
) -> tuple[str, ...]:
    """Return the periods after the first of `periods` that keep late rows of `sources`."""
    history = RowHistory(model, state)
    if not (periods and sources and len(history.ledger.arrived)):
        return ()
    source_digests = digest_texts(map(normalize_label, sources))
    late_row_periods = []
    later_periods = (min(periods) + 1).through(state.last_sealed_period)
    for period in filter(state.get_period_digest, later_periods):
        rows = history.read_admitted_rows(period)
        if is_in(rows.digests[is_in(rows.sources, source_digests)], history.ledger.arrived).any():
            late_row_periods.append(str(period))
    return tuple(late_row_periods)


def _describe_affected_deployment(
    state: State, version: int, aliases: Mapping[str, int]
) -> AffectedDeployment:
    ends = [*(term.since for term in state.terms[1:]), None]
    intervals = zip(state.terms, ends, strict=False)
    return AffectedDeployment(
        version=version,
        reigns=tuple((term.since, end) for term, end in intervals if term.version == version),
        in_mlflow=any(term.in_mlflow for term in state.terms if term.version == version),
        aliases=tuple(sorted(alias for alias, number in aliases.items() if number == version)),
    )


def _is_champion_affected(model: ModelHandle, state: State, champion: int | None) -> bool:
    if champion is None:
        return False
    manifest = model.deployments.read_manifest(model.resolve_version(champion))
    return state.has_revoked_rows(manifest.inputs)


def _audit_predictions(
    model: ModelHandle,
    state: State,
    version: int,
    data: Data,
    output: Destination,
    decoding: DecodingOptions,
) -> PredictionAudit:
    row_counts = Counter[bool]()
    predictor = load_predictor(model, model.resolve_version(version))
    is_compromised = _mark_compromised_heads(state, predictor)

    def build_columns(outputs: NDArray[Any]) -> Mapping[str, NDArray[Any]]:
        votes = predictor.ensemble.convert_to_votes(outputs)
        could_change = predictor.ensemble.mark_changeable_rows(votes, is_compromised)
        row_counts.update({True: int(could_change.sum()), False: int((~could_change).sum())})
        columns = predictor.build_columns(outputs, PredictOptions())
        return columns | {"could_have_changed": could_change}

    write_predictions(predictor, data, output, build_columns, decoding)
    return PredictionAudit(
        version=version,
        output=output.location,
        could_have_changed=row_counts[True],
        provably_unchanged=row_counts[False],
        warnings=tuple(output.warnings),
    )


def _mark_compromised_heads(state: State, predictor: Predictor) -> NDArray[np.bool_]:
    """Mark the heads that anything revoked or replaced so far could have influenced.

    A revoked period or source counts even where it has no rows: they may have been withheld.
    """
    recipe = predictor.manifest.pinned.recipe
    slots = predictor.manifest.slots
    ensemble = predictor.ensemble

    def mark_groups(sources: Collection[str]) -> NDArray[np.bool_]:
        if not recipe.source_groups:
            return np.ones(1, np.bool_)
        return np.isin(range(recipe.group_count), get_digest_groups(digest_texts(sources), recipe))

    def mark_slots(periods: Collection[str]) -> NDArray[np.bool_]:
        is_covering = ensemble.mark_covering_columns(map(state.pinned.parse_period, periods))
        return is_covering.reshape(len(slots), -1)

    is_compromised = mark_slots(state.revoked)
    for period, sources in state.revoked_sources.items():
        is_compromised |= mark_slots([period]) & mark_groups(sources)
    if recipe.source_groups:
        is_compromised |= mark_groups(state.banned)
    slot_wide_causes = {"revoked"} if recipe.source_groups else {"revoked", "banned"}
    for index, slot in enumerate(slots):
        is_withdrawn = slot_wide_causes.intersection(map(state.withdrawn.get, slot.inputs))
        if is_withdrawn or REPLACED in state.find_unsafe_causes(slot.inputs):
            is_compromised[index] = True
    return is_compromised.ravel()
