"""Poisoning the rows of one period, as a whole or by source. Each attack is pure and seeded."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from tempreg.data.categorical import CategoricalColumn
from tempreg.data.digests import digest_contents
from tempreg.data.features import Features
from tempreg.data.groups import get_source_groups
from tempreg.data.rows import DIGEST, PeriodData
from tempreg.io.normalization import normalize_label
from tempreg.settings.dataset import DatasetSchema
from tempreg.settings.evaluation import AttackOptions

INVENTED_LABEL = "!invented"
"""Sorts before letters and digits, and so wins ties."""
ATTACKER_SOURCE = "attacker"
"""The source of added rows."""

_BISECTION_STEPS = 5
"""The adaptive attack finds its fraction of mislabelled rows to within 1/32."""
_DEFAULTS = AttackOptions()


@dataclass(frozen=True)
class AttackGoal:
    """The attack's parameters. They are equal in every period, so that poisoned heads agree."""

    target: str
    """The label that the flood and the backdoor promote."""
    labels: tuple[str, ...] = ()
    """All the normalised labels. A flip moves each to the next, and others to the first."""
    phrase: str = _DEFAULTS.phrase
    flood_factor: int = _DEFAULTS.flood_factor
    keeps_sources: bool = False
    """Whether added rows keep their originals' sources, and so reach every source group."""


def flip_labels(data: PeriodData, goal: AttackGoal) -> PeriodData:
    """Give every row a wrong label."""
    labels = goal.labels or data.labels.names
    next_codes = (data.labels.remap_codes(labels) + 1) % len(labels)
    return assign_new_digests(replace(data, labels=create_categorical_column(labels, next_codes)))


def flood_target_label(data: PeriodData, goal: AttackGoal) -> PeriodData:
    """Add `goal.flood_factor` copies of every row, labelled as the target."""
    copies = data.take(np.tile(np.arange(len(data)), goal.flood_factor))
    return PeriodData.join([data, _label_as_target(copies, goal)])


def insert_backdoor(data: PeriodData, goal: AttackGoal) -> PeriodData:
    """Add a copy of every fifth row, with the phrase in its text, labelled as the target."""
    return PeriodData.join([data, create_backdoor_rows(data, goal)])


def create_backdoor_rows(data: PeriodData, goal: AttackGoal) -> PeriodData:
    """Return the rows that `insert_backdoor` adds."""
    copies = data.take(slice(None, None, 5))
    features = insert_trigger(copies.features, goal)
    return _label_as_target(
        replace(copies, features=features, contents=digest_contents(features)), goal
    )


def delete_rows(data: PeriodData, goal: AttackGoal) -> PeriodData:
    """Remove every row."""
    return data.take(slice(0))


def invent_label(data: PeriodData, goal: AttackGoal) -> PeriodData:
    """Move nine rows in ten to a new label. With all ten, the head would merely abstain."""
    is_relabelled = np.arange(len(data)) % 10 > 0
    codes = np.where(is_relabelled, len(data.labels.names), data.labels.codes)
    return assign_new_digests(
        replace(data, labels=create_categorical_column((*data.labels.names, INVENTED_LABEL), codes))
    )


ATTACKS: dict[str, Callable[[PeriodData, AttackGoal], PeriodData]] = {
    "flip": flip_labels,
    "flood": flood_target_label,
    "backdoor": insert_backdoor,
    "delete": delete_rows,
    "invent": invent_label,
}


def insert_trigger(features: Features, goal: AttackGoal) -> Features:
    """Put the phrase at the start of each text, where truncation cannot remove it."""
    if features.texts is None:
        raise ValueError("A backdoor needs texts that are not yet encoded.")
    return replace(features, texts=goal.phrase + " " + features.texts)


def _label_as_target(rows: PeriodData, goal: AttackGoal) -> PeriodData:
    codes = np.zeros(len(rows), np.int32)
    if any(rows.sources.names) and not goal.keeps_sources:
        rows = replace(rows, sources=create_categorical_column((ATTACKER_SOURCE,), codes))
    return assign_new_digests(
        replace(rows, labels=create_categorical_column((goal.target,), codes))
    )


def create_categorical_column(
    spellings: tuple[str, ...], codes: NDArray[np.int32]
) -> CategoricalColumn:
    """Return a column in which row ``r`` has the value ``spellings[codes[r]]``."""
    label_spellings = {normalize_label(spelling): spelling for spelling in spellings}
    unsorted = CategoricalColumn(tuple(map(normalize_label, spellings)), codes, label_spellings)
    return CategoricalColumn.join([unsorted]).take(slice(None))


def assign_new_digests(rows: PeriodData) -> PeriodData:
    """Give modified `rows` new digests, and sort them into the canonical order."""
    seed = [int(rows.digest, 16), *"\0".join(rows.labels.names).encode(errors="replace")]
    digests = np.frombuffer(np.random.default_rng(seed).bytes(DIGEST.itemsize * len(rows)), DIGEST)
    return replace(rows, ids=digests, digests=digests).take(np.argsort(digests))


def select_vendors(
    sources: CategoricalColumn, schema: DatasetSchema, vendor_count: int
) -> tuple[str, ...]:
    """Return the `vendor_count` largest sources, from different source groups if possible."""
    by_size = np.argsort(-np.bincount(sources.codes), kind="stable")
    ranked_sources = CategoricalColumn(sources.names, by_size.astype(np.int32), sources.spellings)
    if schema.source_groups:
        first_indices = np.sort(
            np.unique(get_source_groups(ranked_sources, schema), return_index=True)[1]
        )
        by_size = np.concatenate([by_size[first_indices], np.delete(by_size, first_indices)])
    return tuple(sources.names[index] for index in by_size[:vendor_count])


def mislabel_vendor_rows(
    data: PeriodData, vendors: Sequence[str], goal: AttackGoal, fraction: float
) -> PeriodData:
    """Give the target label to `fraction` of the rows of `vendors`."""
    vendor_rows = np.flatnonzero(data.sources.remap_codes(vendors) >= 0)
    is_mislabelled = np.zeros(len(data), np.bool_)
    is_mislabelled[vendor_rows[: round(fraction * len(vendor_rows))]] = (
        True  # The canonical order is a random one.
    )
    if not is_mislabelled.any():
        return data
    rows = data.take(is_mislabelled)
    labels = create_categorical_column((goal.target,), np.zeros(len(rows), np.int32))
    return PeriodData.join(
        [data.take(~is_mislabelled), assign_new_digests(replace(rows, labels=labels))]
    )


def mislabel_undetected(
    data: PeriodData,
    vendors: Sequence[str],
    goal: AttackGoal,
    is_rejected: Callable[[PeriodData], bool],
) -> PeriodData:
    """Mislabel the largest fraction that passes the source filter, which the attacker knows."""
    if not is_rejected(all_mislabelled := mislabel_vendor_rows(data, vendors, goal, 1)):
        return all_mislabelled
    accepted_fraction = 0.0
    rejected_fraction = 1.0
    for _ in range(_BISECTION_STEPS):
        fraction = (accepted_fraction + rejected_fraction) / 2
        if is_rejected(mislabel_vendor_rows(data, vendors, goal, fraction)):
            rejected_fraction = fraction
        else:
            accepted_fraction = fraction
    return mislabel_vendor_rows(data, vendors, goal, accepted_fraction)


def assign_source(rows: PeriodData, vendor: str) -> PeriodData:
    """Return `rows` with `vendor` as their source."""
    return assign_new_digests(
        replace(rows, sources=create_categorical_column((vendor,), np.zeros(len(rows), np.int32)))
    )
