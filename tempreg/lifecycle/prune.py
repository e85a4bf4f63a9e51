"""`prune`: delete the deployments, heads and rows that are no longer referenced."""

from collections.abc import Callable, Collection
from datetime import UTC, datetime, timedelta

from tempreg.errors import InputError
from tempreg.formatting import format_list
from tempreg.lifecycle.deletion.versions import (
    DeletionPlan,
    delete_versions,
    list_aliases,
    was_promoted,
)
from tempreg.lifecycle.training import build_slot_record
from tempreg.registry.feature_store import compute_rows_key
from tempreg.registry.mlflow.deletion import ArtifactReferences, VersionId
from tempreg.registry.mlflow.versions import Version, VersionStore
from tempreg.registry.model import ModelHandle, open_model
from tempreg.registry.records.deployment import Manifest
from tempreg.registry.records.state import State
from tempreg.result import Result

# Files with no version may belong to a command that is still running.
_MIN_ORPHAN_AGE = timedelta(days=1)


class Pruning(Result):
    """The result of `prune`, or its plan if `dry_run`."""

    name: str
    doomed: DeletionPlan
    dry_run: bool
    aliases: tuple[str, ...] = ()
    """The aliases for which old versions are retained."""
    copies: tuple[str, ...] = ()
    """The versions that share files with old versions, which are therefore retained."""
    unconfirmed: tuple[int, ...] = ()
    """Deployments, once promoted, whose files a model that the caller cannot see may share."""
    files_left: tuple[str, ...] = ()
    """Directories of deleted versions that tempreg did not write, and so did not delete."""

    @property
    def ok(self) -> bool:
        """False if `unconfirmed` deployments were retained."""
        return self.dry_run or not self.unconfirmed

    def summary(self) -> str:
        """List the deleted and the retained versions."""
        lines = [
            f"{'Would delete' if self.dry_run else 'Deleted'} from {self.name}: {self.doomed}."
        ]
        if not (self.doomed.deployments or self.doomed.heads or self.doomed.data):
            lines = [f"{self.name} has nothing to delete."]
        elif self.dry_run:
            lines.append("Nothing has been changed. To delete these, rerun without --dry-run.")
        notes = {
            "Old versions are kept for these aliases": self.aliases,
            "Old versions are kept because these share their files": self.copies,
            "These directories were registered by hand, and are left alone": self.files_left,
        }
        lines += [f"{note}: {', '.join(items)}." for note, items in notes.items() if items]
        if self.unconfirmed:
            lines.append(f"{self.format_risk()} They are deleted only if you confirm with --yes.")
        return "\n".join(lines)

    def format_risk(self) -> str:
        """Explain why deleting the `unconfirmed` deployments needs a confirmation."""
        return (
            f"Some old deployments were once promoted (version {format_list(self.unconfirmed)}). "
            "Models that this registry does not show you may share their files."
        )


def prune(
    name: str,
    keep: int,
    *,
    dry_run: bool = False,
    confirm: bool | Callable[[Pruning], bool] = False,
) -> Pruning:
    """Delete old deployments, with the heads and rows that only they need.

    The event log, and all versions that an alias, another model or the next update needs, are kept.

    Parameters
    ----------
    name : str
        The name of the registered model.
    keep : int
        The number of newest deployments to keep.
    dry_run : bool, default False
        Only report what would be deleted.
    confirm : bool or callable, default False
        Also delete deployments that were once promoted, without asking. A server may hide models
        that share their files, so there they are otherwise kept. In Python, also a function that
        receives the plan and returns whether to proceed.

    Examples
    --------
    >>> tempreg.prune("tickets", keep=3, dry_run=True)
    """
    if keep < 1:
        raise InputError(f"--keep must be at least 1, got {keep}.")
    with open_model(name, "prune", {"keep": keep}) as model:
        plan = _plan_pruning(model, keep, confirmed=())
        if plan.unconfirmed and confirm and not (dry_run and callable(confirm)):
            is_confirmed = confirm(plan) if callable(confirm) else True
            # Aliases may have moved while `confirm` was running.
            model.refresh_state()
            plan = _plan_pruning(model, keep, plan.unconfirmed if is_confirmed else ())
        if dry_run:
            return plan
        orphan_cutoff = datetime.now(UTC) - _MIN_ORPHAN_AGE
        undeleted_directories = delete_versions(model, plan.doomed, "prune", orphan_cutoff)
        return plan.model_copy(update={"dry_run": False, "files_left": undeleted_directories})


def _plan_pruning(model: ModelHandle, keep: int, confirmed: Collection[int]) -> Pruning:
    state = model.state
    deployment_store = model.deployments.version_store
    head_store = model.heads.version_store
    row_store = model.feature_store.version_store
    references = ArtifactReferences(model.connection)
    deployments = list(deployment_store.list_versions())
    referenced_ids: list[VersionId] = []

    def exclude_referenced(store: VersionStore, versions: list[Version]) -> list[Version]:
        """Move the `versions` that have an alias or a copy to `referenced_ids`. Return the rest."""
        aliased_numbers = set(store.get_aliases().values())
        unreferenced = []
        for version in versions:
            version_id = (store.name, version.number)
            if version.number in aliased_numbers or references.find_other_versions(*version_id):
                referenced_ids.append(version_id)
            else:
                unreferenced.append(version)
        return unreferenced

    def list_stale(store: VersionStore, required_keys: Collection[str | None]) -> list[Version]:
        # A version created after the newest deployment may belong to the next one.
        return [
            version
            for version in (store.list_versions() if deployments else ())
            if version.created < deployments[-1].created
            and version.tags.get("key") not in required_keys
            and version.tags.get("kind") != "sealed_rows"
        ]

    expired = []
    unconfirmed_numbers = []
    for version in exclude_referenced(deployment_store, deployments[:-keep]):
        if version.number in state.aliases.values():
            continue
        needs_check = model.connection.may_hide_models and version.number not in confirmed
        if needs_check and was_promoted(model, version):
            unconfirmed_numbers.append(version.number)
        else:
            expired.append(version)

    retained_deployments = (version for version in deployments if version not in expired)
    manifests = list(map(model.deployments.read_manifest, retained_deployments))
    stale_heads = list_stale(head_store, _get_required_head_keys(state, manifests))
    heads = exclude_referenced(head_store, stale_heads)
    manifests += [model.heads.read_manifest(head) for head in stale_heads if head not in heads]
    stale_row_sets = list_stale(row_store, _get_required_row_keys(state, manifests))
    row_sets = exclude_referenced(row_store, stale_row_sets)
    copies = {
        copy for original in referenced_ids for copy in references.find_other_versions(*original)
    }
    return Pruning(
        name=model.name,
        doomed=DeletionPlan.from_versions(expired, heads, row_sets),
        dry_run=True,
        aliases=list_aliases(model, [*referenced_ids, *copies]),
        copies=tuple(f"{name} version {number}" for name, number in sorted(copies)),
        unconfirmed=tuple(unconfirmed_numbers),
    )


def _get_required_head_keys(state: State, manifests: list[Manifest]) -> set[str | None]:
    head_periods = state.schedule.list_head_periods(state.last_sealed_period)
    slots = [build_slot_record(state, period) for period in head_periods]
    slots += [slot for manifest in manifests for slot in manifest.slots]
    return {slot.key for slot in slots}


def _get_required_row_keys(state: State, manifests: list[Manifest]) -> set[str | None]:
    pinned = state.pinned
    periods = state.schedule.list_periods(state.last_sealed_period)
    digests = [*map(state.get_period_digest, periods), state.validation, pinned.reference]
    keys = {state.ledger_key, *(compute_rows_key(pinned, digest) for digest in digests if digest)}
    for manifest in manifests:
        inputs = filter(None, [*manifest.inputs, state.validation])
        keys |= {compute_rows_key(manifest.pinned, digest) for digest in inputs}
    return keys
