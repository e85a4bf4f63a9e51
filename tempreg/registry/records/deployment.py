"""A stored deployment: a manifest, plain arrays and optionally the encoder, each with a digest."""

import hashlib
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Self

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError
from safetensors.numpy import load, save

from tempreg.data.period import Period
from tempreg.discrepancy.decisions import mark_untrusted
from tempreg.encoders import Encoder
from tempreg.ensemble.builder import Window, assemble_ensemble
from tempreg.ensemble.ensemble import Ensemble, Slot
from tempreg.ensemble.fitting import FitResult
from tempreg.ensemble.label_votes import INTEGER, TEXT
from tempreg.ensemble.schedule import Schedule
from tempreg.errors import IntegrityError
from tempreg.heads.base import Head
from tempreg.heads.factory import get_head_type
from tempreg.registry.records import migrations
from tempreg.registry.records.base import Document, Record, compute_digest, compute_file_digest
from tempreg.registry.records.pinned_recipe import StoredRecipe
from tempreg.settings.recipe import VotingOptions
from tempreg.settings.runtime import RuntimeOptions

MANIFEST_FILE = "manifest.json"
ARRAYS_FILE = "arrays.safetensors"
_ENCODER_DIRECTORY = "encoder"
_ENCODER_DIGESTS_FILE = "encoder.json"


class SlotRecord(Record):
    """The provenance of one slot's head, or the `reason` why the slot abstains."""

    period: str
    key: str | None = None
    """None if there were no rows to fit."""
    inputs: tuple[str, ...] = ()
    """The digests of its window's periods, oldest first."""
    reason: str | None = None
    rows: int = 0
    labels: tuple[str, ...] = ()
    spellings: tuple[str, ...] = ()
    weights_digest: str | None = None
    sources: tuple[str, ...] = ()
    """The trusted sources."""
    dropped: Mapping[str, str] = {}
    note: str | None = None
    version: int | None = None
    """The head's version number in the registry."""
    groups: tuple[SlotRecord, ...] = ()
    """With source groups, the record of each group's head."""

    @classmethod
    def from_fit_result(cls, period: Period, fit_result: FitResult) -> SlotRecord:
        """Build the record of the window that ends at `period`."""
        groups = tuple(cls.from_fit_result(period, group) for group in fit_result.groups)
        record = cls(
            period=str(period),
            reason=fit_result.reason,
            rows=fit_result.row_count,
            dropped=fit_result.dropped,
            note=fit_result.note,
        )
        if head := fit_result.head:
            return record.replace(
                labels=head.labels, spellings=head.spellings, weights_digest=head.digest
            )
        digests = [group.weights_digest for group in groups]
        return record.replace(
            groups=groups,
            labels=tuple(sorted({label for group in groups for label in group.labels})),
            weights_digest=compute_digest(digests) if any(digests) else None,
        )


class Manifest(Document):
    """The metadata of a deployment: everything except its arrays."""

    pinned: StoredRecipe
    voting: VotingOptions
    until: str
    slots: tuple[SlotRecord, ...]
    renamed: Mapping[str, str | None] = {}
    spellings: Mapping[str, str] = {}
    """The spellings that are declared for normalised labels."""
    label_type: str | None = None
    """The type of its predictions. Formats 1 and 2, whose heads did not vote on it, have None."""
    bundled: bool = False
    distances_digest: str | None = None
    untrusted: tuple[str, ...] = ()
    """The periods whose windows are discrepancy outliers."""

    @property
    def key(self) -> str:
        """A digest of all inputs and options that determine its predictions."""
        slots = [slot.key or slot.reason for slot in self.slots]
        recipe = self.pinned.recipe
        voting = self.voting
        options: list[object] = [
            voting.lag,
            voting.filter_periods,
            recipe.labels,
            dict(self.renamed),
        ]
        options += [] if recipe.positive is None else [voting.threshold]
        if self.label_type is not None:
            options += [recipe.negative, recipe.integer_labels]
        return compute_digest(self.pinned.key, self.until, slots, options, self.bundled)

    @property
    def integer_labels(self) -> bool:
        """Whether its predictions are integers rather than text."""
        if self.label_type is not None:
            return self.label_type == INTEGER
        return migrations.infer_integer_labels(self.pinned.recipe)

    @property
    def period_range(self) -> tuple[Period, Period]:
        """The first and the last period that any head covers."""
        until = self.pinned.parse_period(self.until)
        return self.schedule.list_periods(until)[0], until - self.schedule.lag

    @property
    def schedule(self) -> Schedule:
        """Its size, lag and coverage."""
        return Schedule.from_settings(self.pinned.recipe, self.voting)

    @property
    def windows(self) -> list[Window]:
        """The window of each slot."""
        return [Window(self.pinned.parse_period(slot.period), slot.inputs) for slot in self.slots]

    @property
    def inputs(self) -> set[str]:
        """The digests of all row sets that it was trained on, including the reference rows."""
        reference = [self.pinned.reference] if self.pinned.reference else []
        return {digest for slot in self.slots for digest in slot.inputs}.union(reference)


@dataclass(frozen=True, eq=False)
class Deployment:
    """A manifest with its heads. A registered head is a deployment of one slot."""

    manifest: Manifest
    slots: Sequence[Slot]
    distances: NDArray[np.float64] | None = None
    """Shape (2, slots, slots): the distances between the heads' windows, then the thresholds."""
    allow_types: tuple[str, ...] = ()
    """The additional types that the heads of a custom estimator may deserialize."""

    def with_distances(self, distances: NDArray[np.float64]) -> Self:
        """Return a copy with `distances`, whose manifest lists the outlier periods."""
        slots = self.manifest.slots
        has_head = np.array([slot.head is not None for slot in self.slots])
        certified = self.manifest.voting.filter_periods
        outliers = mark_untrusted(distances[0], distances[1], has_head, certified=certified)
        manifest = self.manifest.replace(
            distances_digest=_compute_array_digest(distances),
            untrusted=tuple(slots[index].period for index in np.flatnonzero(outliers)),
        )
        return replace(self, manifest=manifest, distances=distances)

    def with_label_type(self) -> Self:
        """Return a copy whose manifest has the label type that the heads vote for."""
        voted = replace(self, manifest=self.manifest.replace(label_type=TEXT))
        label_type = INTEGER if voted.ensemble.integer_labels else TEXT
        return replace(self, manifest=self.manifest.replace(label_type=label_type))

    @cached_property
    def ensemble(self) -> Ensemble:
        """The ensemble of its heads, on the CPU."""
        manifest = self.manifest
        voting = self.manifest.voting
        distances = self.distances if voting.filter_periods else None
        ensemble = assemble_ensemble(
            self.slots, manifest.pinned.recipe, manifest.schedule, voting.threshold, distances
        )
        runtime = RuntimeOptions(device="cpu", allow_types=self.allow_types)
        ensemble = replace(
            ensemble,
            label_renames=manifest.renamed,
            declared_spellings=manifest.spellings,
            runtime=runtime,
        )
        return ensemble if manifest.label_type else migrations.freeze_spellings(ensemble)

    def save(self, directory: Path) -> None:
        """Write the manifest and the arrays to `directory`."""
        arrays = {
            f"{_format_array_prefix(index, group if slot.groups else None)}.{name}": array
            for index, slot in enumerate(self.slots)
            for group, head in enumerate(slot.groups or [slot.head])
            for name, array in (head.to_arrays() if head else {}).items()
        }
        if self.distances is not None:
            arrays["all.distances"] = self.distances
        (directory / ARRAYS_FILE).write_bytes(save(arrays))
        self.manifest.write(directory / MANIFEST_FILE)

    @classmethod
    def load(cls, directory: Path) -> Self:
        """Read what `save` wrote. Raise `IntegrityError` if any digest does not match."""
        manifest = Manifest.read(directory / MANIFEST_FILE)
        try:
            arrays = load((directory / ARRAYS_FILE).read_bytes())
        except (FileNotFoundError, SafetensorError) as error:
            raise IntegrityError(f"{ARRAYS_FILE} is missing or damaged.") from error
        arrays_by_prefix: defaultdict[str, dict[str, NDArray[np.generic]]] = defaultdict(dict)
        for name, array in arrays.items():
            prefix, _, array_name = name.partition(".")
            arrays_by_prefix[prefix][array_name] = array
        head_class = get_head_type(manifest.pinned.recipe)
        slots = []
        for index, (slot, window) in enumerate(zip(manifest.slots, manifest.windows, strict=True)):
            groups = [
                _load_head(head_class, record, arrays_by_prefix[_format_array_prefix(index, group)])
                for group, record in enumerate(slot.groups)
            ]
            slot_arrays = arrays_by_prefix[_format_array_prefix(index)]
            head = None if groups else _load_head(head_class, slot, slot_arrays)
            slots.append(Slot(window.end, head, slot.reason, tuple(groups)))
        distances = arrays.get("all.distances")
        if _compute_array_digest(distances) != manifest.distances_digest:
            raise IntegrityError("The distances between periods do not match their digest.")
        return cls(manifest, slots, distances)


def _format_array_prefix(slot_index: int, group: int | None = None) -> str:
    """Return the prefix of one head's array names."""
    return str(slot_index) if group is None else f"{slot_index}/{group}"


def _load_head(
    head_class: type[Head], slot: SlotRecord, arrays: Mapping[str, NDArray[np.generic]]
) -> Head | None:
    if slot.weights_digest is None:
        return None
    error = IntegrityError(f"The weights of the head of {slot.period} do not match their digest.")
    try:
        head = head_class.from_arrays(slot.labels, slot.spellings, arrays)
    except KeyError, TypeError, ValueError:
        raise error from None
    if head.digest != slot.weights_digest:
        raise error
    return head


def _compute_array_digest(array: NDArray[np.generic] | None) -> str | None:
    return None if array is None else hashlib.sha256(array.tobytes()).hexdigest()[:32]


class _EncoderDigests(Document):
    digests: dict[str, str]


def write_encoder_bundle(encoder: Encoder, directory: Path) -> None:
    """Copy `encoder` into a deployment's `directory`, for hosts that reach no model hub."""
    encoder.save(directory / _ENCODER_DIRECTORY)
    digests = _compute_file_digests(directory / _ENCODER_DIRECTORY)
    _EncoderDigests(digests=digests).write(directory / _ENCODER_DIGESTS_FILE)


def verify_encoder_bundle(directory: Path) -> Path:
    """Check the digests of the encoder in a deployment's `directory`, and return its path."""
    digests = _compute_file_digests(directory / _ENCODER_DIRECTORY)
    if digests != _EncoderDigests.read(directory / _ENCODER_DIGESTS_FILE).digests:
        raise IntegrityError("The bundled encoder does not match its digests.")
    return directory / _ENCODER_DIRECTORY


def _compute_file_digests(directory: Path) -> dict[str, str]:
    files = (path for path in sorted(directory.rglob("*")) if path.is_file())
    return {path.relative_to(directory).as_posix(): compute_file_digest(path) for path in files}
