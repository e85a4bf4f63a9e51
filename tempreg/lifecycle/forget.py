"""`forget`: erase rows, and every version and file derived from them."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from os import PathLike
from typing import Any, Unpack

import numpy as np

from tempreg.data.digests import digest_ids
from tempreg.data.ids import read_ids
from tempreg.encoders.cache import evict_entries
from tempreg.errors import InputError
from tempreg.formatting import RESTART_NOTICE, format_count, format_list, format_timestamp
from tempreg.lifecycle.deletion.rows import (
    RowSearch,
    get_stored_digests,
    search_rows,
    search_stored_rows,
    store_remaining_rows,
    withdraw_rows,
)
from tempreg.lifecycle.deletion.source_names import (
    find_erased_sources,
    find_retained_names,
    has_logged_names,
    omit_source_names,
)
from tempreg.lifecycle.deletion.versions import (
    DeletionPlan,
    delete_versions,
    find_orphaned_artifacts,
    list_aliases,
    was_promoted,
)
from tempreg.lifecycle.results import Update
from tempreg.lifecycle.update import log_result, redeploy
from tempreg.registry.feature_store import TRUSTED_ROW_TYPES
from tempreg.registry.mlflow.artifacts import ArtifactDirectory
from tempreg.registry.mlflow.deletion import ArtifactReferences, VersionId
from tempreg.registry.mlflow.runs import redact_run_summaries
from tempreg.registry.model import ModelHandle, open_model, retry_on_conflict
from tempreg.registry.publishing import PUBLISH_EVENT, describe_published_copies
from tempreg.registry.records.row_digests import Digests, RowLedger, create_empty_digests, is_in
from tempreg.registry.records.state import CHAMPION
from tempreg.result import Result
from tempreg.settings.commands import document_options, validate_options
from tempreg.settings.dataset import DecodingOptions
from tempreg.settings.gate import PromotionOptions
from tempreg.settings.keywords import ForgetKeywords


class Erasure(Result):
    """The plan of `forget` or, once `erased` is set, its receipt."""

    name: str
    ids: int
    found: int
    """The number of `ids` that occur in stored rows."""
    periods: tuple[str, ...]
    doomed: DeletionPlan
    copies: tuple[str, ...]
    """Versions of other models that share the files of these versions."""
    aliases: tuple[str, ...] = ()
    """The aliases that point at these versions or at their copies."""
    published: tuple[str, ...] = ()
    """The copies that `publish` made. They have separate files, which are not deleted."""
    hidden_copies: bool = False
    """Whether a promoted deployment may also have copies that the caller cannot see."""
    leftovers: tuple[str, ...] = ()
    """Orphaned artifact directories derived from these rows. They are deleted too."""
    files_left: tuple[str, ...] = ()
    """Directories of deleted versions that tempreg did not write, and so did not delete."""
    names_left: tuple[str, ...] = ()
    """Records that tempreg cannot erase, and that name a source whose rows are all erased."""
    unsearched_sets: tuple[str, ...] = ()
    """Validation and reference sets without ids. They may contain rows known only by id."""
    update: Update | None = None
    cache_entries: int = 0
    erased: datetime | None = None

    @property
    def ok(self) -> bool:
        """Whether the rows are erased and no trace of them can remain in the model."""
        return self.erased is not None and not (self.names_left or self.unsearched_sets)

    def format_plan(self) -> str:
        """List what is to be deleted and what is retained."""
        return "\n".join([*self._format_deleted(), *self._format_retained()])

    def _format_deleted(self) -> Iterator[str]:
        periods = f", in {format_list(self.periods)}" if self.periods else ""
        yield f"{self.name} holds {self.found:,} of {format_count(self.ids, 'id')}{periods}."
        yield f"{'Deleted' if self.erased or self.files_left else 'To delete'}: {self.doomed}."
        notes = {
            "Also the files of versions that were deleted in MLflow": self.leftovers,
            "These copies lose their files with them": self.copies,
            "Aliases on these versions, which stop working unless they move": self.aliases,
        }
        yield from (f"{note}: {', '.join(items)}." for note, items in notes.items() if items)
        if self.hidden_copies:
            yield "Any copies in models that this registry does not show you lose them too."

    def _format_retained(self) -> Iterator[str]:
        if self.published:
            yield (
                "These published copies were, or may have been, made from the rows too, and "
                f"tempreg does not delete them: {', '.join(self.published)}. After the erasure, "
                "publish the new champion, and delete each of them with its files."
            )
        if self.unsearched_sets:
            yield (
                "The model knows some of the rows only by their ids, so it cannot find them in "
                f"these sets without ids: {', '.join(self.unsearched_sets)}. Give the rows to "
                "'tempreg update --full-scan' and run this command again, or replace the sets "
                "and prune."
            )
        if self.names_left:
            yield (
                "A source has no rows left, and its name remains where tempreg cannot erase "
                f"it: {'; '.join(self.names_left)}."
            )

    def summary(self) -> str:
        """Format the plan or the receipt."""
        if self.erased:
            exceptions = "" if self.ok else ", except as stated above"
            outcome = (
                f"Erased on {format_timestamp(self.erased)}{exceptions}, along with "
                f"{self.cache_entries:,} of this machine's cache entries. "
                f"Later updates skip these ids. {RESTART_NOTICE}"
            )
        elif self.files_left:
            outcome = (
                "The rows are not erased yet. These directories were registered by hand, so "
                f"delete them yourself: {', '.join(self.files_left)}."
            )
        elif self.update:
            outcome = (
                "Nothing was deleted: the gate refused the new version, so the champion still "
                "needs these rows. To promote it anyway, rerun with --force and --reason."
            )
        else:
            outcome = "Nothing has been changed. To erase these rows, rerun with --yes."
        update_lines = [self.update.summary()] if self.update else []
        return "\n".join([*update_lines, self.format_plan(), outcome])


@dataclass(frozen=True)
class _ErasurePlan:
    erasure: Erasure
    erased_rows: RowLedger
    """The ids to erase, with the contents of their rows."""
    orphaned_artifacts: list[ArtifactDirectory]
    erases_source: bool


@document_options("forget")
def forget(
    name: str,
    ids: Any,
    *,
    confirm: bool | Callable[[Erasure], bool] = False,
    **options: Unpack[ForgetKeywords],
) -> Erasure:
    """Erase rows: retrain without them, promote through the gate, and delete all derived data.

    Parameters
    ----------
    name : str
        The name of the registered model.
    ids : iterable or path
        A file with one id on each line, or a table with the model's id column. In Python, also an
        iterable of ids.
    confirm : bool or callable, default False
        Delete without asking. In Python, also a function that receives the plan and returns whether
        to proceed. With False, the plan is returned and nothing changes.
    **options
        See docs/options.md, or ``help()`` on this function, which lists each one.

    Examples
    --------
    >>> tempreg.forget("tickets", ["T-1041", "T-2210"], confirm=True)
    """
    validate_options("forget", options)
    promotion = PromotionOptions.from_options(options)
    start_time = datetime.now(UTC)
    if promotion.alias != CHAMPION:
        raise InputError("An erasure must replace the champion. Omit --alias.")
    with open_model(name, "forget", options) as model:
        if (id_column := model.state.pinned.recipe.id) is None:
            raise InputError(f"{name} was trained without --id, so its rows have no ids.")
        if isinstance(ids, str | PathLike):
            ids = read_ids(ids, id_column, DecodingOptions.from_options(options))
        id_digests = np.unique(digest_ids(ids))
        if callable(confirm) or not confirm:
            erasure = _plan_erasure(model, id_digests).erasure
            if not (callable(confirm) and confirm(erasure)):
                return erasure

        _record_erasure(model, id_digests, promotion.reason)
        # Plan again: a concurrent update may have stored more of these rows before that event.
        plan = _plan_erasure(model, id_digests)
        erasure = _replace_deployments(model, plan.erasure, promotion)
        if erasure.update and not erasure.update.ok:
            return erasure
        evicted_count = evict_entries(
            plan.erased_rows.get_erased_contents(),
            ids=id_digests,
            has_unknown_contents=len(plan.erased_rows.find_ids_without_contents()) > 0,
        )
        if plan.erases_source and has_logged_names(model):
            redact_run_summaries(model.connection, name)
        undeleted_directories = delete_versions(model, erasure.doomed, "erase", start_time)
        for directory in plan.orphaned_artifacts:
            directory.mark_deleting()
            directory.delete()
        receipt = erasure.model_copy(
            update={
                "cache_entries": evicted_count,
                "files_left": undeleted_directories,
                "erased": None if undeleted_directories else datetime.now(UTC),
            }
        )
        logged_update = receipt.update and omit_source_names(receipt.update)
        logged_receipt = receipt.model_copy(update={"update": logged_update})
        model.run.log_text(logged_receipt.model_dump_json(indent=2), "receipt.json")
        return receipt


def _search_ids(model: ModelHandle, ids: Digests) -> tuple[RowSearch, RowLedger]:
    """Return the rows that have `ids`, and a ledger of their ids and content digests."""
    search = search_rows(model, lambda _, rows: is_in(rows.ids, ids))
    previous_contents = model.feature_store.read_ledger(model.state.ledger_key).contents
    erased_rows = RowLedger(forgotten=ids, contents=previous_contents).add_contents(search.selected)
    # Sets without ids are searched by the content digests of the matched rows.
    stored = [match for match in search.stored if match.period is not None]
    stored += search_stored_rows(
        model, lambda _, rows: erased_rows.find_erased(rows), TRUSTED_ROW_TYPES
    )
    return replace(search, stored=stored), erased_rows


def _plan_erasure(model: ModelHandle, ids: Digests) -> _ErasurePlan:
    """Compute what to delete for `ids`, and what will remain. Writes nothing."""
    search, erased_rows = _search_ids(model, ids)
    references = ArtifactReferences(model.connection)
    orphaned_artifacts, digests = find_orphaned_artifacts(
        model, references, erased_rows, search.digests
    )
    deployments = model.deployments.find_trained_on(digests)
    heads = model.heads.find_trained_on(digests)
    row_versions = [match.version for match in search.stored]
    deletion = DeletionPlan.from_versions(deployments, heads, row_versions)
    affected_versions = _find_affected_versions(model, deletion, references)
    copies = affected_versions - _list_versions(model, deletion)
    stored_ids = (match.selected.ids for match in search.stored)
    erased_sources = find_erased_sources(model, search, ids)
    untraceable_digests = search.unlisted_digests | _find_pruned_reference_sets(model)
    set_names = {str(match.period or match.version.tags["kind"]) for match in search.stored}
    erasure = Erasure(
        name=model.name,
        ids=len(ids),
        found=int(is_in(ids, create_empty_digests(), *stored_ids).sum()),
        periods=tuple(sorted(set_names)),
        doomed=deletion,
        copies=tuple(f"{name} version {number}" for name, number in sorted(copies)),
        aliases=list_aliases(model, affected_versions),
        published=describe_published_copies(model.event_log, digests | untraceable_digests),
        hidden_copies=model.connection.may_hide_models
        and any(was_promoted(model, version) for version in deployments),
        leftovers=tuple(map(str, orphaned_artifacts)),
        names_left=find_retained_names(model, search, erased_sources, heads),
        unsearched_sets=_find_unsearched_sets(model, search, erased_rows),
    )
    return _ErasurePlan(erasure, erased_rows, orphaned_artifacts, len(erased_sources) > 0)


def _find_pruned_reference_sets(model: ModelHandle) -> set[str]:
    """Return the digests of the reference sets of published copies that are no longer stored."""
    inputs: set[str] = set()
    for event in model.event_log.list_versions():
        if event.tags.get("event") == PUBLISH_EVENT:
            inputs.update(model.event_log.read_event(event).details["inputs"])
    seals = model.state.seals.values()
    period_digests = {digest for seal in seals for digest in (*seal.previous_digests, seal.digest)}
    return inputs - period_digests - get_stored_digests(model)


def _find_unsearched_sets(
    model: ModelHandle, search: RowSearch, erased_rows: RowLedger
) -> tuple[str, ...]:
    """Name the sets without ids, if a row in `erased_rows` was seen but has no content digest."""
    pending = model.feature_store.read_ledger(model.state.ledger_key).pending.values()
    seen_ids = [create_empty_digests(), *pending, *(rows.ids for rows in search.selected)]
    if not is_in(erased_rows.find_ids_without_contents(), *seen_ids).any():
        return ()
    matches = search_stored_rows(model, lambda _, rows: rows.ids == rows.digests, TRUSTED_ROW_TYPES)
    deleted_versions = [match.version for match in search.stored]
    return tuple(
        f"{model.feature_store.version_store.name} version {match.version.number}"
        for match in matches
        if match.version not in deleted_versions
    )


def _list_versions(model: ModelHandle, deletion: DeletionPlan) -> set[VersionId]:
    return {
        (version_store.name, number)
        for version_store, numbers in deletion.group_by_store(model)
        for number in numbers
    }


def _find_affected_versions(
    model: ModelHandle, deletion: DeletionPlan, references: ArtifactReferences
) -> set[VersionId]:
    """Return the versions to delete, and all others that share their files."""
    versions = _list_versions(model, deletion)
    return versions.union(*(references.find_other_versions(*version) for version in versions))


@retry_on_conflict
def _record_erasure(model: ModelHandle, ids: Digests, reason: str | None) -> None:
    """Remove the rows with `ids` from the state, and exclude them from every later input."""
    search, erased_rows = _search_ids(model, ids)
    references = ArtifactReferences(model.connection)
    find_orphaned_artifacts(model, references, erased_rows, search.digests)  # May raise.
    store_remaining_rows(model, search)
    state = withdraw_rows(model.state, search, "forgotten")
    ledger = model.feature_store.read_ledger(state.ledger_key)
    ledger = replace(
        ledger,
        forgotten=np.union1d(ledger.forgotten, ids),
        contents=np.union1d(ledger.contents, erased_rows.contents),
    )
    state = state.replace(ledger_key=model.feature_store.store_ledger(ledger, model.run.id))
    summary = f"Took out the rows of {format_count(len(ids), 'id')}."
    model.append_event("forget", summary, state, reason=reason)


def _replace_deployments(
    model: ModelHandle, erasure: Erasure, promotion: PromotionOptions
) -> Erasure:
    """Deploy without the erased rows, and promote that if the champion is to be deleted."""
    if not (erasure.doomed.heads or erasure.doomed.deployments):
        return erasure
    deletes_champion = model.state.aliases.get(CHAMPION) in erasure.doomed.deployments
    update = log_result(model, redeploy(model, promotion if deletes_champion else None))
    references = ArtifactReferences(model.connection)
    aliases = list_aliases(model, _find_affected_versions(model, erasure.doomed, references))
    return erasure.model_copy(update={"update": update, "aliases": aliases})
