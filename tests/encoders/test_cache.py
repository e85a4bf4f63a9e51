from dataclasses import replace

import numpy as np
import pytest

from tempreg.data.dataset import read_dataset
from tempreg.data.digests import digest_ids
from tempreg.encoders import Encoder, encode_period
from tempreg.encoders.cache import FeatureCache, evict_entries
from tempreg.errors import TempregError
from tempreg.evaluation.tickets import generate_tickets
from tempreg.settings.dataset import DatasetSchema
from tests.encoders.models import create_encoder


@pytest.fixture(scope="module")
def periods():
    dataset = read_dataset(
        generate_tickets(3, 8), DatasetSchema(text="text", label="team", time="date")
    )
    return [dataset[period] for period in dataset.counts]


def list_entries(directory):
    return sorted(directory.rglob("features/*"))


def test_a_period_is_encoded_once_and_comes_back_bit_for_bit(periods, bert, tmp_path):
    encoder = create_encoder(bert)
    expected = [encode_period(data, encoder).features.numbers for data in periods]
    FeatureCache(encoder, tmp_path).encode(periods[1])
    first = list(FeatureCache(encoder, tmp_path).encode_all(periods))
    unloadable = Encoder(encoder.options, encoder.runtime, tmp_path / "absent")
    second = list(FeatureCache(unloadable, tmp_path).encode_all(periods))
    for results in (first, second):
        np.testing.assert_array_equal([data.features.numbers for data in results], expected)
        assert [data.digest for data in results] == [data.digest for data in periods]
    assert len(list_entries(tmp_path)) == 3


def test_other_rows_or_another_encoder_miss_and_eviction_finds_them_all(periods, bert, tmp_path):
    for options in (
        {},
        {"pooling": "first"},
        {"precision": "full"},
        {"prompt": "q "},
        {"encoder_rules": 1},
    ):
        cache = FeatureCache(create_encoder(bert, **options), tmp_path)
        list(cache.encode_all([periods[0], periods[0].take(slice(1, None)), periods[1]]))
    assert len(list_entries(tmp_path)) == 15
    (foreign_file := tmp_path / "features/model.safetensors").write_text("not ours")
    assert evict_entries(periods[0].contents[:1], tmp_path) == 5
    assert evict_entries(periods[0].contents[-1:], tmp_path) == 5
    assert (
        evict_entries(periods[2].contents, tmp_path)
        == evict_entries(periods[1].contents, tmp_path / "no")
        == 0
    )
    assert foreign_file.exists()


def test_eviction_by_id_also_deletes_entries_without_ids(periods, bert, tmp_path):
    cache = FeatureCache(create_encoder(bert), tmp_path)
    ids = digest_ids(range(16))
    list(cache.encode_all([replace(periods[0], ids=ids[:8]), replace(periods[1], ids=ids[8:])]))
    cache.encode(periods[2])
    assert evict_entries(ids[:0], tmp_path, ids=ids[:1]) == 1
    assert evict_entries(ids[:0], tmp_path, ids=ids[:1], has_unknown_contents=True) == 1
    assert evict_entries(periods[1].contents, tmp_path) == 1


def test_a_damaged_entry_is_encoded_again(periods, bert, tmp_path):
    cache = FeatureCache(create_encoder(bert), tmp_path)
    expected = cache.encode(periods[0]).features.numbers
    (entry,) = list_entries(tmp_path)
    whole = entry.read_bytes()
    entry.write_bytes(whole[:-10])
    np.testing.assert_array_equal(cache.encode(periods[0]).features.numbers, expected)
    assert entry.read_bytes() == whole


def test_cache_directory_comes_from_environment(periods, bert, tmp_path, monkeypatch):
    monkeypatch.delenv("TEMPREG_CACHE", raising=False)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "user"))
    FeatureCache(create_encoder(bert)).encode(periods[0])
    assert len(list_entries(tmp_path / "user/tempreg")) == 1

    monkeypatch.setenv("TEMPREG_CACHE", str(bert / "config.json"))
    with pytest.raises(TempregError, match="Set TEMPREG_CACHE"):
        FeatureCache(create_encoder(bert)).encode(periods[0])
