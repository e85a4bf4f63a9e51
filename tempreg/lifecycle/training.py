"""Training and registering a model's missing heads, and deploying their vote as the challenger."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from itertools import starmap, tee

import numpy as np

from tempreg.compute.parallel import map_in_threads
from tempreg.data.period import Period
from tempreg.data.rows import PeriodData
from tempreg.ensemble.builder import HeadStore, Window, build_ensemble, list_voting_windows
from tempreg.ensemble.fitting import FitResult
from tempreg.ensemble.label_votes import TEXT
from tempreg.errors import InputError, IntegrityError
from tempreg.io.normalization import normalize_label
from tempreg.lifecycle.results import Challenger
from tempreg.registry.mlflow.versions import Version
from tempreg.registry.model import ModelHandle
from tempreg.registry.records import migrations
from tempreg.registry.records.deployment import Deployment, Manifest, SlotRecord
from tempreg.registry.records.pinned_recipe import PinnedRecipe
from tempreg.registry.records.state import CHALLENGER, State
from tempreg.settings.recipe import VotingOptions


class RegistryHeadStore(HeadStore):
    """The heads of one recipe, each stored as a model version. Row keys are digests.

    Attributes
    ----------
    trained
        The periods whose heads this store has registered.
    """

    def __init__(self, model: ModelHandle, pinned: PinnedRecipe) -> None:
        super().__init__(pinned.recipe, model.runtime)
        self._model = model
        self._pinned = pinned
        self._heads: dict[Window, tuple[SlotRecord, FitResult]] = {}
        self.trained: list[str] = []

    def load_rows(self, key: str) -> PeriodData:
        """Return the stored rows whose digest is `key`."""
        if (data := self._model.read_rows(self._pinned, key)) is None:
            raise IntegrityError(
                f"{self._model.feature_store.version_store.name} has lost the rows with the "
                f"digest {key}. Run 'tempreg update' with the files that hold them."
            )
        return data

    def load_reference(self) -> PeriodData | None:
        """Return the recipe's reference rows."""
        return self.load_rows(self._pinned.reference) if self._pinned.reference else None

    def has_fit(self, window: Window) -> bool:
        """Return True if the head of `window` is registered."""
        return self._find_head_version(window) is not None

    def load_fit(self, window: Window) -> FitResult:
        """Read the registered head of `window`, and verify its digest."""
        if window not in self._heads:
            version = self._find_head_version(window)
            assert version is not None
            self._cache_head(window, self._model.heads.read_deployment(version), version)
        return self._heads[window][1]

    def prefetch_heads(self, windows: Sequence[Window]) -> None:
        """Read the registered heads of `windows`, concurrently if the registry is a server."""
        list(map_in_threads(self.get_fit, windows, self._model.connection.concurrency))

    def save_fits(self, fits: Iterable[tuple[Window, FitResult]]) -> None:
        """Register each head, as a deployment of one slot."""
        model = self._model
        encoder = model.get_encoder(self._pinned)
        to_register, to_cache = tee(starmap(self._build_head_deployment, fits))
        for version in model.heads.register(to_register, encoder, model.run.id):
            head = next(to_cache)
            (window,) = head.manifest.windows
            if model.heads.version_store.has_added(version):  # Else a concurrent save won.
                self._cache_head(window, head, version)
            self.trained.append(head.manifest.until)

    def get_slot_record(self, window: Window) -> SlotRecord:
        """Return the key, inputs and version of the registered head of `window`."""
        self.load_fit(window)
        return self._heads[window][0]

    def require_rows(self, state: State, windows: Sequence[Window]) -> None:
        """Raise `InputError` if one of `windows` has neither a head nor stored rows.

        If that window abstained instead, later inputs would decide which heads vote.
        """
        features = self._model.feature_store
        self._model.heads.version_store.prefetch_versions(len(windows))
        features.version_store.prefetch_versions(len(windows) + self.recipe.coverage)
        for window in (window for window in windows if window.inputs and not self.has_fit(window)):
            for period in state.schedule.list_window_periods(window.end):
                digest = state.get_period_digest(period)
                if digest and not features.find_version(self._pinned, digest):
                    raise InputError(
                        f"This vote needs the rows that were sealed for {period}, and they are "
                        "not stored. Run 'tempreg update' with the files that hold them, or use "
                        "a smaller --size."
                    )

    def reuse_distances(self) -> None:
        """Cache the current challenger's distances, so that only new heads are compared."""
        number = self._model.state.aliases.get(CHALLENGER)
        if number and (version := self._model.deployments.version_store.get_version(number)):
            # If that deployment is corrupt, all distances are recomputed.
            with suppress(IntegrityError):
                challenger = self._model.deployments.read_deployment(version)
                assert challenger.distances is not None
                windows = challenger.manifest.windows
                keys = [self._pinned.compute_head_key(*window) for window in windows]
                shared = [
                    i for i, slot in enumerate(challenger.manifest.slots) if slot.key == keys[i]
                ]
                distances = challenger.distances[np.ix_([0, 1], shared, shared)]
                self.distance_cache.add([windows[i] for i in shared], distances)

    def _find_head_version(self, window: Window) -> Version | None:
        return self._model.heads.version_store.find_by_key(self._pinned.compute_head_key(*window))

    def _build_head_deployment(self, window: Window, fit: FitResult) -> Deployment:
        slot = SlotRecord.from_fit_result(window.end, fit).replace(
            key=self._pinned.compute_head_key(*window),
            inputs=window.inputs,
            sources=self._list_trusted_sources(window, fit),
        )
        manifest = Manifest(
            pinned=self._pinned, voting=VotingOptions(size=1), until=slot.period, slots=(slot,)
        )
        return Deployment(manifest, [fit.to_slot(window.end)]).with_label_type()

    def _cache_head(self, window: Window, stored: Deployment, version: Version) -> None:
        (record,) = stored.manifest.slots
        (slot,) = stored.slots
        fit = FitResult(slot.head, slot.reason, groups=tuple(map(FitResult, slot.groups)))
        self._heads[window] = (record.replace(version=version.number), fit)

    def _list_trusted_sources(self, window: Window, fit: FitResult) -> tuple[str, ...]:
        if not (self.recipe.source and any(fit.heads)):
            return ()
        sources = (self.load_rows(digest).sources for digest in window.inputs)
        spellings = {name: text for column in sources for name, text in column.spellings.items()}
        trusted = spellings.keys() - set(map(normalize_label, fit.dropped))
        return tuple(spellings[name] for name in sorted(trusted))


def train_missing_heads(model: ModelHandle, state: State, periods: Sequence[Period]) -> list[str]:
    """Train and register the heads that `periods` lack, and return their periods."""
    store = RegistryHeadStore(model, state.pinned)
    windows = [
        Window.from_schedule(period, state.schedule, state.get_period_digest) for period in periods
    ]
    store.require_rows(state, windows)
    store.fit_missing(windows)
    return store.trained


def build_slot_record(state: State, period: Period) -> SlotRecord:
    """Return the key and inputs of the head at `period`, or its abstention reason."""
    window = Window.from_schedule(period, state.schedule, state.get_period_digest)
    if window.inputs:
        return SlotRecord(
            period=str(period), key=state.pinned.compute_head_key(*window), inputs=window.inputs
        )
    is_revoked = any(
        str(covered) in state.revoked for covered in state.schedule.list_window_periods(period)
    )
    return SlotRecord(period=str(period), reason="revoked" if is_revoked else "no rows")


def deploy_challenger(
    model: ModelHandle, state: State, end: Period, rebuilt_state: State | None = None
) -> Challenger:
    """Train the missing heads, register their vote, and record `state` with it as challenger.

    `rebuilt_state` has another recipe to build from. It is not recorded until the gate accepts it.
    """
    build_state = rebuilt_state or state
    store = RegistryHeadStore(model, build_state.pinned)
    windows = list_voting_windows(build_state.schedule, end, build_state.get_period_digest)
    store.require_rows(build_state, windows)
    manifest = Manifest(
        pinned=build_state.pinned,
        voting=build_state.voting,
        until=str(end),
        slots=tuple(build_slot_record(build_state, window.end) for window in windows),
        renamed=build_state.renamed,
        spellings=_get_declared_spellings(build_state),
        label_type=TEXT,  # A placeholder for `with_label_type`; the key is the same for any type.
        bundled=build_state.packaging.bundle_encoder and bool(build_state.pinned.recipe.text),
    )
    if existing := model.deployments.version_store.find_by_key(manifest.key):
        store.fit_missing(windows)  # Retrain any heads that were deleted as corrupt.
        version = existing
        deployment = model.deployments.read_deployment(existing)
    else:
        deployment = _build_deployment(store, build_state, manifest)
        encoder = model.get_encoder(build_state.pinned)
        (version,) = model.deployments.register([deployment], encoder, model.run.id)
    model.append_event(
        "rebuild" if rebuilt_state else "deploy",
        f"Version {version.number}, which ends at {end}, became the challenger.",
        state.replace(aliases={**state.aliases, CHALLENGER: version.number}),
        version=version.number,
    )
    model.sync_aliases()
    model.rename_run(end)
    return Challenger.from_deployment(
        deployment, version.number, new=not existing, trained=store.trained
    )


def _get_declared_spellings(state: State) -> dict[str, str]:
    """Return the spellings that `relabel` declared. The heads vote on all others."""
    renames = [(old, new) for old, new in sorted(state.renamed.items()) if new]
    targets = {normalize_label(new): new for _, new in renames}
    respelled = {old: new for old, new in renames if normalize_label(new) == old}
    stored = migrations.select_stored_spellings(state.spellings, state.pinned.recipe, targets)
    return targets | stored | respelled


def _build_deployment(store: RegistryHeadStore, state: State, manifest: Manifest) -> Deployment:
    """Train or load the heads that `manifest` names, and return their deployment."""
    store.reuse_distances()
    windows = manifest.windows
    until = state.pinned.parse_period(manifest.until)
    store.fit_missing(windows)
    store.prefetch_heads(windows)
    ensemble = build_ensemble(store, state.get_period_digest, state.schedule, until)
    slots = (
        store.get_slot_record(window) if window.inputs else slot
        for window, slot in zip(windows, manifest.slots, strict=True)
    )
    manifest = manifest.replace(slots=tuple(slots))
    if state.spellings and state.pinned.recipe.source_groups:
        labels = (label for slot in manifest.slots for label in slot.labels)
        spellings = migrations.add_normalized_spellings(manifest.spellings, labels)
        manifest = manifest.replace(spellings=spellings)
    # Every deployment records the distances, even without the period filter.
    deployment = Deployment(manifest, ensemble.slots).with_distances(store.get_distances(windows))
    return deployment.with_label_type()
