"""Two inputs that differ in one source: either one is refused, or no other group's head differs."""

import io
import pickle
from contextlib import suppress

import numpy as np
import pandas as pd
import pytest

import tempreg
from tempreg.data.dataset import read_dataset
from tempreg.data.groups import split_by_group
from tempreg.encoders import Encoder, encode_period
from tempreg.ensemble.label_votes import respell_labels
from tempreg.errors import InputError
from tempreg.settings.recipe import Recipe
from tempreg.settings.runtime import RuntimeOptions
from tests.data.samples import small_encoder
from tests.data.test_twins import (
    COLUMNS,
    LAST,
    QUERIES,
    WRITERS,
    make_month,
    poison_rows,
    save_rows,
)

VENDORS = ["mallory", "oak", "elm", "ash"]
GROUPED = {**COLUMNS, "source": "vendor", "source_groups": VENDORS}
MONTHS = ["2023-01", "2023-02", "2023-03"]


def make_source_rows(vendor, rows=40):
    """Every vendor numbers its rows from 0, so ids collide."""
    months = (make_month(number, rows, seed=10 + VENDORS.index(vendor)) for number in (1, 2, 3))
    return pd.concat(months, ignore_index=True).assign(vendor=vendor)


HONEST = pd.concat(map(make_source_rows, VENDORS[1:]), ignore_index=True)
CLEAN = pd.concat([make_source_rows("mallory"), HONEST], ignore_index=True)


def add_attacker_rows(rows, honest=HONEST):
    return pd.concat([rows.assign(vendor="mallory"), honest], ignore_index=True)


def make_twin(seed):
    """What the twin test does to one month, Mallory does to each, among the others' rows."""
    rows = poison_rows(seed)
    rows = rows[rows["date"].str.startswith(str(LAST))].head(200)
    table = add_attacker_rows(pd.concat(rows.assign(date=f"{name}-28") for name in MONTHS))
    return table.iloc[np.random.default_rng(seed).permutation(len(table))]


def honest_rows(dataset):
    periods = (dataset[period] for period in dataset.counts)
    parts = (part for data in periods for part in split_by_group(data, dataset.schema)[1:])
    return [(part.period, part.digest, part.labels.spellings) for part in parts if len(part)]


def honest_heads(ensemble):
    heads = [head for slot in ensemble.slots for head in slot.groups[1:]]
    return [head and (head.digest, head.spellings) for head in heads]


def assert_certified_hold(clean, attacked):
    certified = clean["certified_sources"] >= 1
    assert certified.mean() > 0.5
    assert attacked["prediction"][certified].tolist() == clean["prediction"][certified].tolist()


@pytest.mark.parametrize("is_first_run", [True, False])
def test_other_groups_are_read_the_same(tmp_path, is_first_run):
    clean = read_dataset(CLEAN, Recipe(**GROUPED))
    schema = Recipe(**GROUPED) if is_first_run else clean.schema
    compared = 0
    for seed in range(16):
        path = save_rows(make_twin(seed), WRITERS[seed // 4], tmp_path / "twin.csv")
        with suppress(InputError):
            dataset = read_dataset(path, schema)
            assert dataset.schema == clean.schema, seed
            assert honest_rows(dataset) == honest_rows(clean), seed
            compared += 1
    assert compared >= (8 if is_first_run else 12)


@pytest.mark.parametrize(
    ("cells", "option"),
    [
        ({"z": "oops"}, "--categorical"),
        ({"z": "[1, 2]"}, "--embedding-width"),
        ({"x": "1,5"}, "--decimal"),
        ({"date": [f"28/0{1 + row % 9}/2023" for row in range(900)]}, "--time-format"),
    ],
)
def test_a_source_with_most_rows_of_every_period_cannot_steer_a_first_run(cells, option):
    rows = add_attacker_rows(make_source_rows("mallory", 300).assign(**cells))
    with pytest.raises(InputError, match=f"source 'mallory'.*{option}"):
        read_dataset(rows, Recipe(**GROUPED))
    clean = read_dataset(CLEAN, Recipe(**GROUPED))
    assert honest_rows(read_dataset(rows, clean.schema)) == honest_rows(clean)


def test_integer_labels_of_one_source_do_not_change_schema():
    """The heads vote on the label type, so reading infers none."""
    rows = add_attacker_rows(make_source_rows("mallory", 300).assign(y="7"))
    clean = read_dataset(CLEAN, Recipe(**GROUPED))
    poisoned = read_dataset(rows, Recipe(**GROUPED))
    assert poisoned.schema == clean.schema
    assert honest_rows(poisoned) == honest_rows(clean)


def test_one_source_cannot_respell_labels_of_other_groups():
    rows = add_attacker_rows(make_source_rows("mallory", 3000).replace({"y": {"Lo": "LO"}}))
    dataset = read_dataset(rows, Recipe(**GROUPED))
    parts = map(respell_labels, split_by_group(dataset[min(dataset.counts)], dataset.schema))
    mallory_spelling, *other_spellings = (p.labels.spellings["lo"] for p in parts if len(p))
    assert (mallory_spelling, set(other_spellings)) == ("LO", {"Lo"})


def test_one_source_cannot_show_that_another_s_ids_were_not_rounded():
    honest = HONEST.assign(key="1234567890123450000")
    clean, attacked = (
        read_dataset(
            add_attacker_rows(make_source_rows("mallory").assign(key=key), honest),
            Recipe(**GROUPED),
        )
        for key in ("1", "1234567890123456789")
    )
    assert honest_rows(attacked) == honest_rows(clean)


def test_unlisted_sources_are_rejected_and_affect_nothing():
    stranger = make_source_rows("oak", 300).assign(
        vendor="stranger", z="oops", y="7", date="28/01/2023"
    )
    clean = read_dataset(CLEAN, Recipe(**GROUPED))
    dataset = read_dataset(pd.concat([stranger, CLEAN]), Recipe(**GROUPED))
    assert dataset.rejected_rows.by_reason == {"an unlisted source": 900}
    assert (dataset.schema, dataset.digest) == (clean.schema, clean.digest)
    with pytest.raises(InputError, match=r"an unlisted source.*vendor is 'stranger'"):
        read_dataset(stranger, clean.schema)


def test_no_batch_of_the_encoder_holds_two_groups_texts(tmp_path, monkeypatch):
    options = {**GROUPED, "text": "vendor", "encoder": small_encoder(tmp_path)}
    dataset = read_dataset(CLEAN, Recipe(**options))
    data = dataset[min(dataset.counts)]
    batches = []
    encoder = pickle.loads(
        pickle.dumps(Encoder(dataset.schema, RuntimeOptions()))
    )  # as on a Ray worker
    encode = encoder.encode
    monkeypatch.setattr(encoder, "encode", lambda f: batches.append(set(f.texts)) or encode(f))
    numbers = encode_period(data, encoder).features.numbers
    assert batches == [{vendor} for vendor in VENDORS]
    np.testing.assert_array_equal(numbers[:, -2:], data.features.numbers)


def run_update(name, rows, until, **options):
    options |= {"size": 3, "until": until, "promote": False}
    return tempreg.update(name, rows, **GROUPED, **options)


def load_challenger(name):
    return tempreg.load(name, "challenger")


def test_a_registered_model_keeps_its_other_heads_and_certified_answers(registry):
    run_update("clean", CLEAN, "2023-03")
    run_update("first", save_rows(make_twin(1), WRITERS[1], registry / "first.csv"), "2023-03")
    run_update("later", make_twin(4), "2023-02")
    run_update("later", save_rows(make_twin(3), WRITERS[0], registry / "later.csv"), "2023-03")
    clean = load_challenger("clean")
    for attacked in map(load_challenger, ("first", "later")):
        assert honest_heads(attacked.ensemble) == honest_heads(clean.ensemble)
        assert_certified_hold(clean.predict(QUERIES), attacked.predict(QUERIES))

    # Mallory's rows have the ids of everyone's, and replace only Mallory's.
    tempreg.amend("later", make_source_rows("mallory"), "2023-01..2023-03", promote=False)
    assert honest_heads(load_challenger("later").ensemble) == honest_heads(clean.ensemble)


def test_a_period_stays_open_only_for_the_group_whose_rows_are_missing(registry):
    def train(rows, until):
        options = {**GROUPED, "size": 3, "until": until, "late_rows": "arrival"}
        return tempreg.train("m", rows, **options).intake

    flood = make_source_rows("mallory", 600)
    train(add_attacker_rows(flood[flood["date"] < "2023-03"]), "2023-02")
    # The month as a whole now looks tiny, but only through Mallory.
    assert list(train(HONEST, "2023-03").open) == ["2023-03"]
    late = HONEST[HONEST["date"] > "2023-03"].head(5).assign(key=[*map(str, range(100, 105))])
    intake = train(add_attacker_rows(flood, pd.concat([HONEST, late])), "2023-04")
    # Mallory's 600 rows join March's 120. For the others March is sealed, so theirs are late.
    assert "2023-03" not in intake.open
    assert (intake.used, intake.counted_on_arrival) == (720 + 5, 5)


def build_fit_arguments(table):
    """Read a file with pandas, which types each column by all of its cells."""
    text = io.StringIO(table.to_csv(index=False, quoting=1))
    rows = pd.read_csv(text, lineterminator="\n").dropna(subset="y")
    X = rows[COLUMNS["features"]]
    return {"X": X, "y": rows["y"], "time": rows["date"], "sources": rows["vendor"]}


@pytest.mark.parametrize("is_first_run", [True, False])
def test_an_estimator_keeps_its_other_heads_and_certified_answers(is_first_run):
    def fitted(table):
        vote = tempreg.TemporalAggregationClassifier(
            size=3, until="2023-03" if is_first_run else "2023-02", source_groups=VENDORS
        )
        if not is_first_run:
            vote.fit(**build_fit_arguments(CLEAN))
        return vote.partial_fit(**build_fit_arguments(table))

    clean = fitted(CLEAN)
    compared = 0
    for seed in range(8):
        with suppress(InputError):
            attacked = fitted(make_twin(seed))
            assert honest_heads(attacked.ensemble_) == honest_heads(clean.ensemble_), seed
            assert_certified_hold(clean.certify(QUERIES), attacked.certify(QUERIES))
            compared += 1
    assert compared >= (4 if is_first_run else 8)
