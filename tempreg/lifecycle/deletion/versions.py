"""Deleting versions and orphaned artifacts, in an order that is safe to interrupt and rerun."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from datetime import datetime
from pathlib import Path
from typing import Self

from safetensors import SafetensorError, safe_open

from tempreg.data.dataset import UNDATED
from tempreg.data.rows import PeriodData
from tempreg.errors import IntegrityError
from tempreg.formatting import format_count, format_list
from tempreg.registry.mlflow.artifacts import ArtifactDirectory
from tempreg.registry.mlflow.deletion import ArtifactReferences, VersionId
from tempreg.registry.mlflow.versions import Version, VersionStore
from tempreg.registry.model import ModelHandle, retry_on_conflict
from tempreg.registry.records.base import Record
from tempreg.registry.records.deployment import ARRAYS_FILE, MANIFEST_FILE, Manifest
from tempreg.registry.records.period_file import load_period
from tempreg.registry.records.row_digests import RowLedger, is_in


class DeletionPlan(Record):
    """The numbers of the versions to delete."""

    deployments: tuple[int, ...]
    heads: tuple[int, ...]
    data: tuple[int, ...]

    @classmethod
    def from_versions(
        cls, deployments: Iterable[Version], heads: Iterable[Version], data: Iterable[Version]
    ) -> Self:
        """Return the plan that deletes `deployments`, `heads` and `data`."""
        groups = {"deployments": deployments, "heads": heads, "data": data}
        return cls(**{name: tuple(v.number for v in versions) for name, versions in groups.items()})

    def group_by_store(self, model: ModelHandle) -> Iterator[tuple[VersionStore, tuple[int, ...]]]:
        """Yield the numbers in deletion order. Data goes last: a rerun finds the rest by it."""
        yield model.deployments.version_store, self.deployments
        yield model.heads.version_store, self.heads
        yield model.feature_store.version_store, self.data

    def __str__(self) -> str:
        groups = {"deployment": self.deployments, "head": self.heads, "stored row set": self.data}
        parts = [
            f"{format_count(len(v), noun)} (version {format_list(v)})"
            for noun, v in groups.items()
            if v
        ]
        return "; ".join(parts) or "nothing"


def list_aliases(model: ModelHandle, versions: Iterable[VersionId]) -> tuple[str, ...]:
    """Describe every alias that points to one of `versions`, which may be of any model."""
    requested = set(versions)
    version_store = model.deployments.version_store
    return tuple(
        f"{name}@{alias} (version {number})"
        for name in sorted({name for name, _ in requested})
        for alias, number in sorted(replace(version_store, name=name).get_aliases().items())
        if (name, number) in requested
    )


def was_promoted(model: ModelHandle, version: Version) -> bool:
    """Return True if `version` has been the champion, or was promoted to another alias."""
    gate_tags = {value for tag, value in version.tags.items() if tag.startswith("gate_")}
    champions = {term.version for term in model.state.terms}
    return version.number in champions or not gate_tags.isdisjoint({"promoted", "forced"})


def delete_versions(
    model: ModelHandle, deletion: DeletionPlan, event: str, orphans_before: datetime
) -> tuple[str, ...]:
    """Record and execute `deletion`, and delete orphaned artifacts older than `orphans_before`.

    Returns the directories that are kept because tempreg did not create them. The deletion of all
    other files is verified.
    """
    if deletion.deployments or deletion.heads or deletion.data:
        _record_deletion(model, deletion, event)
    references = ArtifactReferences(model.connection)
    external_directories = []
    for version_store, numbers in deletion.group_by_store(model):
        references.delete_orphaned_artifacts(version_store, orphans_before)
        for version in filter(None, map(version_store.get_version, numbers)):
            if not (files := version_store.get_artifacts(version)).model_id:
                external_directories.append(str(files))
            version_store.delete_version(version)
    return tuple(external_directories)


@retry_on_conflict
def _record_deletion(model: ModelHandle, deletion: DeletionPlan, event: str) -> None:
    aliases = {a: v for a, v in model.state.aliases.items() if v not in deletion.deployments}
    state = model.state.replace(aliases=aliases)
    model.append_event(
        event, f"Began to delete {deletion}.", state, always=True, **deletion.model_dump()
    )


def find_orphaned_artifacts(
    model: ModelHandle, references: ArtifactReferences, erased: RowLedger, digests: set[str]
) -> tuple[list[ArtifactDirectory], set[str]]:
    """Return the orphaned directories that derive from `erased` rows, or are corrupt.

    A version that is deleted manually in MLflow leaves its directory orphaned. `digests` identifies
    the row sets known to contain erased rows, and is returned with those found here added.
    """
    orphans = []
    digests = set(digests)
    for files in references.find_orphaned_artifacts(model.feature_store.version_store):
        with files.open([ARRAYS_FILE]) as directory:
            if not _may_contain_rows(directory / ARRAYS_FILE):
                continue
            try:
                data = load_period(directory / ARRAYS_FILE)
            except IntegrityError:
                orphans.append(files)
                continue
        is_undated = data.period == UNDATED
        is_erased = erased.find_erased(data) if is_undated else is_in(data.ids, erased.forgotten)
        if data.digest in digests or is_erased.any():
            if data.digest not in {*digests, *model.state.withdrawn}:
                _require_unused(model, data)
            orphans.append(files)
            digests.add(data.digest)
    for model_store in (model.heads, model.deployments) if digests else ():
        for files in references.find_orphaned_artifacts(model_store.version_store):
            with files.open([MANIFEST_FILE]) as directory:
                try:
                    inputs = Manifest.read(directory / MANIFEST_FILE).inputs
                    is_tainted = not inputs.isdisjoint(digests)
                except IntegrityError:
                    is_tainted = bool(files.list_files())
            orphans += [files] if is_tainted else []
    # Rows go last, since a rerun finds the heads and deployments by their digests.
    return orphans[::-1], digests


def _may_contain_rows(path: Path) -> bool:
    """Return True if the file at `path` has features or is corrupt, False if only digests."""
    try:
        with safe_open(path, "numpy") as file:
            names = file.keys()
    except FileNotFoundError, SafetensorError:
        return path.exists()
    return "numbers" in names


def _require_unused(model: ModelHandle, data: PeriodData) -> None:
    """Raise `IntegrityError` if a head trained on the orphaned `data`: it cannot be retrained."""
    if model.heads.find_trained_on({data.digest}):
        raise IntegrityError(
            f"The rows of {data.period} were deleted from {model.name}_data, so their "
            f"heads cannot be retrained without these ids. Run 'tempreg revoke {model.name} "
            f"--periods {data.period} --reason TEXT', and then this command again."
        )
