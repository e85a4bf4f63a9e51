"""`verify`: check every stored version against its digests and tags."""

from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Unpack

from tempreg.data.period import Period
from tempreg.errors import InputError, IntegrityError
from tempreg.formatting import format_count
from tempreg.lifecycle.deletion.versions import list_aliases
from tempreg.lifecycle.predict import load_predictor
from tempreg.lifecycle.training import RegistryHeadStore
from tempreg.progress import track_progress
from tempreg.registry.deployment_store import DeploymentStore
from tempreg.registry.mlflow.deletion import ArtifactReferences, VersionId
from tempreg.registry.mlflow.versions import NoFilesError, TagError, Version, VersionStore
from tempreg.registry.model import ModelHandle, open_model
from tempreg.registry.publishing import list_published_copies
from tempreg.registry.records.deployment import (
    Deployment,
    Manifest,
    SlotRecord,
    verify_encoder_bundle,
)
from tempreg.registry.records.state import CHAMPION
from tempreg.result import Result
from tempreg.settings.commands import document_options, validate_options
from tempreg.settings.keywords import VerifyKeywords

_RESTORE_REMEDY = "Restore what is damaged or missing from a backup."
_RECREATE_REMEDY = (
    "Without a backup, delete {}, whose files are damaged. 'tempreg update' with the original "
    "files recreates the versions that the model still needs."
)
_TAG_REMEDY = "A version with a wrong tag is intact: set the tag to the value in its files."
_MOUNT_REMEDY = "Where a version has no files at all, first check that their storage is mounted."
_ALIAS_REMEDY = "Set each alias to the version that the log has."
_RETRAIN_REMEDY = (
    "Retraining gives the same weights only on the same type of hardware and with the same library "
    "versions, such as the torch in the head's requirements.txt. If nothing has changed, the "
    "stored head is not the one that its rows give."
)


class _WeightsMismatchError(IntegrityError):
    """A head's files are intact, but refitting it gives different weights."""


class Verification(Result):
    """The number of items of each type that `verify` checked, and the errors in `faults`."""

    name: str
    checked: dict[str, int]
    faults: tuple[str, ...]
    aliases: tuple[str, ...] = ()
    """The aliases that point at a version with an error, or at one that shares its files."""
    remedies: tuple[str, ...] = ()

    @property
    def ok(self) -> bool:
        """Whether `faults` is empty."""
        return not self.faults

    def summary(self) -> str:
        """List the errors and their remedies."""
        counts = ", ".join(format_count(count, noun) for noun, count in self.checked.items())
        error_count = format_count(len(self.faults), "fault")
        outcome = f"found {error_count}" if self.faults else "all intact"
        lines = [f"Checked {counts} of {self.name}: {outcome}."]
        lines += [f"  - {message}" for message in self.faults]
        if self.aliases:
            lines.append(f"These aliases are affected: {', '.join(self.aliases)}.")
        return "\n".join([*lines, *self.remedies])


@document_options("verify")
def verify(name: str, *, retrain: bool = False, **options: Unpack[VerifyKeywords]) -> Verification:
    """Recompute every digest, and check tags, coverage, aliases and the champion's encoder.

    With `retrain`, also fit each head again from its stored rows and compare the weights, which
    requires the same type of hardware and the same library versions. A copy of a deployment
    is verified without its original. Writes nothing.

    Parameters
    ----------
    name : str
        The name of the registered model.
    retrain : bool, default False
        Also fit each head again, and compare the weights.
    **options
        See docs/options.md, or ``help()`` on this function, which lists each one.

    Examples
    --------
    >>> tempreg.verify("tickets")
    """
    validate_options("verify", options)
    with open_model(name, "verify", options) as model:
        verifier = _Verifier(model)
        event_store = model.event_log.version_store
        has_log = not model.is_published and event_store.get_latest_version() is not None
        if has_log:
            verifier.check_log()
            verifier.check_feature_store()
            verifier.check_heads(retrain)
        if model.is_published:
            versions = list_published_copies(model)
        else:
            versions = list(model.deployments.version_store.list_versions())
        if not (has_log or versions):
            raise model.create_not_found_error()
        verifier.check_deployments(versions, has_log)
        return verifier.build_result()


@dataclass
class _Verifier:
    """Collects all errors. Each `check_*` method uses the digests that the earlier ones read."""

    model: ModelHandle
    check_counts: Counter[str] = field(default_factory=Counter)
    errors: list[str] = field(default_factory=list)
    _periods_by_digest: dict[str, Period] = field(default_factory=dict)
    _weight_digests: dict[str | None, set[str | None]] = field(default_factory=dict)
    _failed_versions: set[VersionId] = field(default_factory=set)
    _damaged_versions: list[str] = field(default_factory=list)
    """The versions whose files are corrupt, and that an update can recreate."""
    _remedies: list[str] = field(default_factory=list)

    def build_result(self) -> Verification:
        affected = set(self._failed_versions)
        if affected and not self.model.is_published:
            references = ArtifactReferences(self.model.connection)
            for version_id in self._failed_versions:
                affected.update(references.find_other_versions(*version_id))
        remedies = list(dict.fromkeys(self._remedies))
        if self._damaged_versions:
            remedies.append(_RECREATE_REMEDY.format(", ".join(self._damaged_versions)))
        return Verification(
            name=self.model.name,
            checked=dict(self.check_counts),
            faults=tuple(self.errors),
            aliases=list_aliases(self.model, affected),
            remedies=tuple(remedies),
        )

    def check_log(self) -> None:
        event_log = self.model.event_log
        log_name = event_log.version_store.name
        with self._collect_errors():
            for event in event_log.list_versions():
                with self._collect_errors("event", (log_name, event.number)):
                    event_log.read_event(event)
        with self._collect_errors():
            state = self.model.state
            mlflow_aliases = self.model.deployments.version_store.get_aliases()
            if state.ledger_key:
                self.model.feature_store.read_ledger(state.ledger_key)
            for alias, expected in state.aliases.items():
                if (actual := mlflow_aliases.get(alias)) != expected:
                    self._add_error(
                        f"The alias {alias} is on version {actual}, and the log has {expected}.",
                        _ALIAS_REMEDY,
                    )
            latest_event = event_log.get_latest_version()
            if latest_event and [latest_event] != list(event_log.list_versions())[-1:]:
                self._add_error(f"Events are missing from {log_name}.", _RESTORE_REMEDY)

    def check_feature_store(self) -> None:
        feature_store = self.model.feature_store
        store = feature_store.version_store
        for version in _track_versions("Checking rows", feature_store.list_versions()):
            with (
                self._collect_errors("row set", (store.name, version.number)),
                self._track_damaged_files(store, version),
            ):
                rows = feature_store.read_rows(version)
                self._periods_by_digest[rows.digest] = rows.period

    def check_heads(self, retrain: bool) -> None:
        store = self.model.heads.version_store
        for version in _track_versions("Checking heads", store.list_versions()):
            with self._collect_errors("head", (store.name, version.number)):
                manifest = self._load_manifest(self.model.heads, version, require_all_tags=True)
                (slot,) = manifest.slots
                location = f"{store.name} version {version.number}"
                self._weight_digests.setdefault(slot.key, set()).add(slot.weights_digest)
                self._require_coverage(manifest, slot, location)
                if retrain:
                    if slot.weights_digest not in self._compute_refit_digests(manifest):
                        raise _WeightsMismatchError(f"{location}: Retraining gives other weights.")
                    self.check_counts["retrained head"] += 1

    def _compute_refit_digests(self, manifest: Manifest) -> Iterator[str | None]:
        """Yield the weights digest after refitting by the current rules, then by format 2's."""
        recipe = manifest.pinned.recipe
        for rules in (recipe, recipe.with_format_2_rules()):
            head_store = RegistryHeadStore(self.model, manifest.pinned.replace(recipe=rules))
            (fit,) = head_store.fit_windows(manifest.windows)
            yield SlotRecord.from_fit_result(manifest.period_range[1], fit).weights_digest

    def check_deployments(self, versions: list[Version], has_log: bool) -> None:
        deployments = self.model.deployments
        name = deployments.version_store.name
        champion_number = deployments.version_store.get_aliases().get(CHAMPION)
        for version in _track_versions("Checking deployments", versions):
            with self._collect_errors("deployment", (name, version.number)):
                manifest = self._load_manifest(deployments, version, require_all_tags=has_log)
                for slot in manifest.slots:
                    registered_digests = self._weight_digests.get(slot.key)
                    if registered_digests and slot.weights_digest not in registered_digests:
                        raise IntegrityError(
                            f"{name} version {version.number}: Its head of {slot.period} is not "
                            "the registered one."
                        )
                if version.number == champion_number or not has_log:
                    load_predictor(self.model, version).warm_up()

    def _load_manifest(
        self, store: DeploymentStore, version: Version, *, require_all_tags: bool
    ) -> Manifest:
        with (
            self._track_damaged_files(store.version_store, version),
            store.version_store.open_files(version) as directory,
        ):
            manifest = Deployment.load(directory).manifest
            if manifest.bundled:
                verify_encoder_bundle(directory)
            tags = store.build_tags(manifest)
            if not require_all_tags:
                tags = {key: value for key, value in tags.items() if key in version.tags}
            version.require_tags(tags)
        return manifest

    def _require_coverage(self, manifest: Manifest, slot: SlotRecord, location: str) -> None:
        end = manifest.pinned.parse_period(slot.period)
        if slot.key != manifest.pinned.compute_head_key(end, slot.inputs):
            raise IntegrityError(f"{location}: Its key is not that of its recipe and rows.")
        for digest in slot.inputs:
            period = self._periods_by_digest.get(digest)
            if period is None:
                raise IntegrityError(f"{location}: Its training rows are missing or damaged.")
            if period not in manifest.schedule.list_window_periods(end):
                raise IntegrityError(f"{location}: It trained on {period}, outside its window.")

    @contextmanager
    def _track_damaged_files(self, version_store: VersionStore, version: Version) -> Iterator[None]:
        """Add `version` to `_damaged_versions` if the block detects corrupt files."""
        try:
            yield
        except IntegrityError as error:
            # A copy has no rows or heads from which to recreate it.
            if not isinstance(error, TagError | NoFilesError) and self.check_counts["event"]:
                self._damaged_versions.append(f"{version_store.name} version {version.number}")
            raise

    @contextmanager
    def _collect_errors(
        self, item_type: str | None = None, version: VersionId | None = None
    ) -> Iterator[None]:
        """Count one `item_type`. Record the block's error and continue, so that all are listed."""
        self.check_counts.update([item_type] if item_type else [])
        try:
            yield
        except (IntegrityError, InputError) as error:
            self._failed_versions.update([version] if version else [])
            if isinstance(error, TagError):
                self._add_error(str(error), _TAG_REMEDY)
            elif isinstance(error, NoFilesError):
                self._add_error(str(error), _MOUNT_REMEDY, _RESTORE_REMEDY)
            elif isinstance(error, _WeightsMismatchError):
                self._add_error(str(error), _RETRAIN_REMEDY)
            elif isinstance(error, IntegrityError):
                self._add_error(str(error), _RESTORE_REMEDY)
            else:  # The message includes the remedy.
                self._add_error(str(error))

    def _add_error(self, message: str, *remedies: str) -> None:
        if message not in self.errors:
            self.errors.append(message)
        self._remedies += remedies


def _track_versions(description: str, versions: Iterable[Version]) -> Iterator[Version]:
    """Yield `versions`, and advance a progress bar after each."""
    versions = list(versions)
    with track_progress(description, len(versions)) as advance_progress:
        for version in versions:
            yield version
            advance_progress(1)
