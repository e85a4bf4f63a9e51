"""Erasing source names, which may identify people, and keeping them out of permanent logs."""

import re
from collections.abc import Collection, Iterable, Iterator

import numpy as np

from tempreg.data.digests import NO_ID, digest_texts
from tempreg.formatting import format_list
from tempreg.io.normalization import normalize_label
from tempreg.lifecycle.deletion.rows import RowSearch
from tempreg.lifecycle.ingestion.storage import RowHistory
from tempreg.lifecycle.results import Challenger, Update
from tempreg.registry.mlflow.versions import Version
from tempreg.registry.model import ModelHandle
from tempreg.registry.records.row_digests import Digests, create_empty_digests, is_in

_FIRST_FORMAT_WITHOUT_NAMES = 3
"""Earlier formats wrote source names to the tags of heads and to the summaries of runs."""


def omit_source_names(update: Update) -> Update:
    """Return `update` without source names, for logging with a run."""
    deployment = update.deployment and omit_dropped_sources(update.deployment)
    return update.model_copy(update={"deployment": deployment})


def omit_dropped_sources(challenger: Challenger) -> Challenger:
    """Return `challenger` without the names of the sources that its heads dropped."""
    return challenger.replace(dropped_sources={})


def find_erased_sources(model: ModelHandle, search: RowSearch, ids: Digests) -> Digests:
    """Return the digests of the sources that have no row left once `ids` are erased."""
    selected = np.concatenate([create_empty_digests(), *(rows.sources for rows in search.selected)])
    sources: Digests = np.unique(selected[selected != NO_ID])
    history = RowHistory(model, model.state)
    for period in map(model.state.pinned.parse_period, model.state.seals):
        if not len(sources):
            break
        rows = history.read_listed_rows(period)
        is_kept = ~is_in(rows.ids, ids, history.ledger.forgotten)
        sources = sources[~is_in(sources, rows.sources[is_kept])]
    return sources


def has_logged_names(model: ModelHandle) -> bool:
    """Return True if `model` was created in a format that logged source names."""
    return _has_former_format(next(model.event_log.list_versions()))


def _has_former_format(version: Version) -> bool:
    return int(version.tags.get("format", 0)) < _FIRST_FORMAT_WITHOUT_NAMES


def find_retained_names(
    model: ModelHandle, search: RowSearch, sources: Digests, heads: Iterable[Version]
) -> tuple[str, ...]:
    """Describe the records that keep a name of `sources` and that tempreg cannot erase.

    `heads` are the versions that the erasure deletes.
    """
    if not len(sources):
        return ()
    state = model.state
    groups = state.pinned.recipe.source_groups
    declared = set(map(normalize_label, groups)) if isinstance(groups, tuple) else set()
    revoked = set(state.banned).union(*state.revoked_sources.values())
    stored = {name for match in search.stored for name in match.source_names}
    candidates = sorted(declared | revoked | stored)
    is_erased = is_in(digest_texts(candidates), sources)
    names = {name for name, erased in zip(candidates, is_erased, strict=True) if erased}

    log_name = model.event_log.version_store.name
    records = []
    if names & declared:
        records.append(f"--source-groups, in every version of {log_name}, manifest and run")
    if names & revoked:
        records.append(
            f"the revocation, in {log_name} from then on and in the run of 'tempreg revoke'"
        )
    if events := list(_find_events_mentioning(model, names)):
        records.append(
            f"the --reason of {log_name} version {format_list(events)}, also in runs and tags"
        )
    if any(map(_has_former_format, heads)):
        records.append("the free pages of MLflow's database, which held tags, until it is vacuumed")
    if deleted_heads := _find_deleted_tagged_heads(model):
        records.append(
            f"possibly the tags of {model.name}_heads version {format_list(deleted_heads)}, "
            "which MLflow keeps for deleted versions in its table model_version_tags"
        )
    return tuple(records)


def _find_events_mentioning(model: ModelHandle, names: Collection[str]) -> Iterator[int]:
    """Yield the events whose --reason has one of the normalised `names` as a whole word."""
    pattern = re.compile(rf"(?<![\w-])(?:{'|'.join(map(re.escape, names))})(?![\w-])")
    for event in model.event_log.list_versions() if names else ():
        if pattern.search(normalize_label(model.event_log.read_reason(event) or "")):
            yield event.number


def _find_deleted_tagged_heads(model: ModelHandle) -> list[int]:
    """Return the heads of former formats that were deleted without removing their tags first."""
    if not has_logged_names(model):
        return []
    heads = list(model.heads.version_store.list_versions())
    stored = {head.number for head in heads}
    untagged = (head.number for head in heads if not _has_former_format(head))
    deleted = set(range(1, min(untagged, default=max(stored, default=0)))) - stored
    for event in model.event_log.list_versions():
        if event.tags.get("event") in ("prune", "erase") and not _has_former_format(event):
            deleted -= set(model.event_log.read_event(event).details["heads"])
    return sorted(deleted)
