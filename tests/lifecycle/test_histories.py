"""Any sequence of commands agrees with a reference model of which rows each version contains."""

import itertools
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import HealthCheck, Phase, seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

import tempreg
from tempreg.data.digests import digest_ids
from tempreg.registry.model import open_model
from tests.lifecycle.support import (
    FEATURES,
    NUMERIC,
    encode_feature_vectors,
    find_files_containing,
    format_month,
    generate_stream,
    get_artifact_directory,
    list_versions,
    mark_months,
)

FORCE = {"force": True, "reason": "a test"}
SEEDS = itertools.count()
"""Shared by all histories, so that no two rows in the registry have the same features."""
AGES = st.integers(0, 1)
"""How many periods before the newest. Every ensemble covers these two."""


def generate_rows(period, row_count):
    frame = generate_stream(period, row_count, seed=next(SEEDS))
    return frame[mark_months(frame, period)].assign(period=period)


def generate_personal_rows(period):
    """Return three rows from a source that has no others."""
    return generate_rows(period, 3).assign(vendor=f"person{next(SEEDS)}@example.org")


class CommandStateMachine(RuleBasedStateMachine):
    """The export only grows, so every excluded row is in the input of each later command."""

    def __init__(self):
        super().__init__()
        self.name = f"m{next(SEEDS)}"
        self.until = 4
        self.size = 2
        periods = [generate_rows(period, 30) for period in range(1, 5)]
        self.export = pd.concat([*periods, generate_personal_rows(4)])
        self.trusted_sets = {
            "validation": self.export.iloc[::2][[*FEATURES, "kind"]],
            "reference": self.export.iloc[::3][[*FEATURES, "kind"]],
        }
        self.reference_keys = set(self.export.key.iloc[::3])
        self.periods_without_v1 = set()
        self.period_keys = {period: self.get_keys(period) for period in range(1, 5)}
        self.ingested_keys = set(self.export.key)
        self.erased_keys = set()
        self.removed_keys = set()
        self.revoked_periods = set()
        self.once_revoked_periods = set()
        self.version_keys = {}
        self.copy_keys = {}
        options = {"id": "key", "source": "vendor", "size": 2, "late_rows": "arrival"}
        tempreg.update(
            self.name, self.export, until=format_month(4), **NUMERIC, **options, **self.trusted_sets
        )

    def get_keys(self, period):
        """Return the exported keys of a period, except those of a source revoked in it."""
        is_revoked = (self.export.vendor == "v1") & (period in self.periods_without_v1)
        return set(self.export.key[(self.export.period == period) & ~is_revoked])

    def is_unsafe(self, version):
        training_keys, reference_keys = self.version_keys[version]
        return bool(
            training_keys & self.removed_keys or (training_keys | reference_keys) & self.erased_keys
        )

    @rule(size=st.integers(2, 4), advance=st.booleans())
    def update_model(self, size, advance):
        self.size = size
        if advance:
            self.until += 1
            self.export = pd.concat([self.export, generate_rows(self.until, 30)])
            periods = set(self.export.period) - self.once_revoked_periods
            self.period_keys[self.until] = set().union(*map(self.get_keys, periods))
            self.period_keys[self.until] -= self.ingested_keys
            self.ingested_keys |= self.period_keys[self.until]
        options = {"until": format_month(self.until), "size": size, **self.trusted_sets, **FORCE}
        tempreg.update(self.name, self.export, **options)

    @rule(age=st.integers(0, 3))
    def backdate_rows(self, age):
        period = self.until - age
        late_rows = [generate_rows(period, 3), generate_personal_rows(period)]
        self.export = pd.concat([self.export, *late_rows])

    @rule(age=AGES)
    def amend_period(self, age):
        if (period := self.until - age) not in self.revoked_periods:
            self.period_keys[period] |= self.get_keys(period) - self.ingested_keys
            self.ingested_keys |= self.get_keys(period)
            tempreg.amend(self.name, self.export, format_month(period), **FORCE)

    @rule(age=AGES)
    def replace_rows(self, age):
        period = self.until - age
        candidates = self.period_keys[period] & self.get_keys(period) - self.erased_keys
        if len(kept_keys := set(sorted(candidates)[1:])) > 12:
            rows = self.export[self.export.key.isin(kept_keys)]
            tempreg.amend(self.name, rows, format_month(period), replace=True, **FORCE)
            self.removed_keys |= self.period_keys[period] - kept_keys
            self.period_keys[period] = kept_keys
            self.revoked_periods.discard(period)

    @precondition(lambda self: not self.revoked_periods)
    @rule(age=AGES)
    def revoke_period(self, age):
        period = self.until - age
        self.revoked_periods.add(period)
        self.once_revoked_periods.add(period)
        # `replace_rows` may restore most of the rows again, so mark the versions instead.
        for version, (training_keys, _) in self.version_keys.items():
            if training_keys & self.period_keys[period]:
                training_keys.add(marker := f"revoked in version {version}")
                self.removed_keys.add(marker)
        tempreg.revoke(self.name, format_month(period), reason="poisoned")

    @rule(age=AGES)
    def revoke_source_in_period(self, age):
        period = self.until - age
        revoked_keys = self.period_keys[period] & set(self.export.key[self.export.vendor == "v1"])
        self.periods_without_v1.add(period)
        self.period_keys[period] -= revoked_keys
        self.removed_keys |= revoked_keys
        tempreg.revoke(self.name, format_month(period), source="v1", reason="poisoned")

    @rule(index=st.integers(0, 122))
    def forget_row(self, index):
        self.forget_rows(self.export.iloc[[-1 - index]], [])

    @rule(index=st.integers(0, 1))
    def forget_source(self, index):
        names = self.export.vendor[self.export.vendor.str.contains("@")].unique()
        name = names[-index]
        self.forget_rows(self.export[self.export.vendor == name], [name.encode()])

    def forget_rows(self, rows, markers):
        self.erased_keys |= set(rows.key)
        receipt = tempreg.forget(self.name, rows.key, confirm=True, **FORCE)
        assert receipt.ok, receipt
        named_directories = []
        for number, keys in self.copy_keys.items():
            is_named = any(f"_live version {number} " in copy for copy in receipt.published)
            assert is_named or keys.isdisjoint(rows.key)
            named_directories += [get_artifact_directory(f"{self.name}_live", number)] * is_named
        for path in find_files_containing(*encode_feature_vectors(rows), *markers):
            assert any(map(Path(path).absolute().is_relative_to, named_directories)), path

    @rule()
    def prune_versions(self):
        tempreg.prune(self.name, 1)

    @rule(index=st.integers(0, 2))
    def publish_version(self, index):
        numbers = [int(version.version) for version in list_versions(self.name)]
        version = numbers[-1 - index % len(numbers)]
        options = {"as_name": f"{self.name}_live", "version": version}
        if self.is_unsafe(version):
            with pytest.raises(tempreg.InputError, match="have since been"):
                tempreg.publish(self.name, **options)
        else:
            number = tempreg.publish(self.name, **options).target_version
            self.copy_keys[number] = set().union(*self.version_keys[version])

    @rule()
    def roll_back_champion(self):
        try:
            champion = tempreg.rollback(self.name).champion
        except tempreg.InputError:  # There may be no safe champion to return to.
            return
        tempreg.rollback(self.name, release=True)
        assert not self.is_unsafe(champion)

    @invariant()
    def check_heads_and_unsafe_versions(self):
        expected_keys = [
            set() if period in self.revoked_periods else self.period_keys[period] - self.erased_keys
            for period in range(self.until - self.size + 1, self.until + 1)
        ]
        with open_model(self.name, "test", {}) as model:
            challenger = model.resolve_version("challenger")
            manifest = model.deployments.read_manifest(challenger)
            for keys, slot in zip(expected_keys, manifest.slots, strict=True):
                stored_ids = [
                    model.read_rows(manifest.pinned, digest).ids for digest in slot.inputs
                ]
                ids = np.concatenate([digest_ids([]), *stored_ids])
                assert sorted(ids.tolist()) == sorted(digest_ids(keys).tolist()), slot.period
        keys = set().union(*expected_keys), self.reference_keys - self.erased_keys
        self.version_keys.setdefault(challenger.number, keys)
        numbers = (int(version.version) for version in list_versions(self.name))
        assert set(tempreg.status(self.name).unsafe_versions) == set(
            filter(self.is_unsafe, numbers)
        )

    def teardown(self):
        assert tempreg.verify(self.name).faults == ()


@pytest.mark.system
@pytest.mark.parametrize("history_count", [4, pytest.param(60, marks=pytest.mark.slow)])
def test_every_history_matches_reference_model(registry, history_count):
    options = settings(
        max_examples=history_count,
        stateful_step_count=14,
        deadline=None,
        database=None,
        phases=[Phase.generate],
        suppress_health_check=list(HealthCheck),
    )
    run_state_machine_as_test(seed(0)(CommandStateMachine), settings=options)
