"""In each format, an attacker either causes a refusal or changes no row of another."""

import pytest

from tests.io.twins import (
    FILE_NAMES,
    MUTATIONS,
    PARTITION_THREATS,
    STORES,
    THREATS,
    assert_honest_rows_unchanged,
    build_records,
    save_partitions,
    save_records,
)


@pytest.mark.parametrize("threat", THREATS, ids=str)
@pytest.mark.parametrize("store", STORES)
def test_forged_records_change_no_honest_row(tmp_path, store, threat):
    def save_twin(seed):
        return save_records(store, tmp_path / str(seed), build_records(threat, seed), threat)

    # The system tests apply every mutation to every store.
    is_exhaustive = store == "rows.jsonl"
    seeds = range(len(MUTATIONS)) if is_exhaustive else [STORES.index(store) % 4]
    assert_honest_rows_unchanged(save_twin, threat, seeds)


@pytest.mark.parametrize("threat", PARTITION_THREATS, ids=str)
def test_forged_files_change_no_other_partition(tmp_path, threat):
    def save_twin(seed):
        return save_partitions(tmp_path / str(seed), threat, seed)

    assert_honest_rows_unchanged(save_twin, threat, range(0, len(FILE_NAMES), 2))
