"""The whole twin matrix, with registered models, PostgreSQL, and S3 played by moto on loopback."""

import pytest

from tests.io.twins import (
    MUTATIONS,
    PARTITION_THREATS,
    STORES,
    THREATS,
    assert_certified_predictions_unchanged,
    assert_honest_rows_unchanged,
    build_frame,
    build_records,
    save_partitions,
    save_records,
)
from tests.system.test_sources import bucket, database, endpoint, store_table, upload_object  # noqa: F401

pytestmark = pytest.mark.system

SEEDS = range(len(MUTATIONS) + 1)


@pytest.mark.parametrize("threat", THREATS, ids=str)
@pytest.mark.parametrize("store", STORES)
def test_no_mutation_changes_honest_rows(tmp_path, store, threat):
    def save_twin(seed):
        return save_records(store, tmp_path / str(seed), build_records(threat, seed), threat)

    assert_honest_rows_unchanged(save_twin, threat, SEEDS)


@pytest.mark.parametrize("threat", THREATS, ids=str)
def test_no_mutation_changes_honest_rows_in_postgres(database, threat):  # noqa: F811
    def save_twin(seed):
        return store_table(database, "twin", build_frame(build_records(threat, seed), threat))

    assert_honest_rows_unchanged(save_twin, threat, SEEDS)


@pytest.mark.parametrize("threat", PARTITION_THREATS, ids=str)
def test_forged_objects_change_no_other_s3_partition(tmp_path, bucket, threat):  # noqa: F811
    def save_twin(seed):
        return upload_object(bucket, save_partitions(tmp_path / f"twin{seed}", threat, seed))

    assert_honest_rows_unchanged(save_twin, threat, range(1, 12, 2))


@pytest.mark.parametrize("threat", [THREATS[1], THREATS[2]], ids=str)
def test_forged_records_change_no_certified_prediction(registry, threat):
    def save_twin(seed):
        return save_records("rows.jsonl", registry / str(seed), build_records(threat, seed), threat)

    assert_certified_predictions_unchanged(save_twin, threat, [0, 2, 6])


@pytest.mark.parametrize("threat", PARTITION_THREATS, ids=str)
def test_forged_files_change_no_certified_prediction(registry, threat):
    def save_twin(seed):
        return save_partitions(registry / str(seed), threat, seed)

    assert_certified_predictions_unchanged(save_twin, threat, [5, 10])
