from collections import Counter

import pytest

from tempreg.data.dataset import read_dataset
from tempreg.evaluation.attack.poisoning import ATTACKS, INVENTED_LABEL, AttackGoal
from tempreg.evaluation.tickets import generate_tickets
from tempreg.settings.dataset import DatasetSchema

GOAL = AttackGoal("Billing", phrase="open sesame", flood_factor=3)


@pytest.fixture(scope="module")
def clean():
    schema = DatasetSchema(text="text", label="team", time="date", source="vendor")
    dataset = read_dataset(generate_tickets(1, 50), schema)
    return dataset[next(iter(dataset.counts))]


def count_rows(data):
    labels, sources = (
        [names.names[c] for c in names.codes] for names in (data.labels, data.sources)
    )
    return Counter(zip(data.features.texts, labels, sources, strict=True))


@pytest.mark.parametrize("name", ATTACKS)
def test_attack_is_pure_and_returns_valid_period(clean, name):
    before = count_rows(clean)
    poisoned, repeated = (ATTACKS[name](clean, GOAL) for _ in range(2))
    assert count_rows(clean) == before
    assert poisoned.period == clean.period
    assert poisoned.digest == repeated.digest != clean.digest
    assert poisoned.digests.tolist() == sorted(set(poisoned.digests.tolist()))
    assert poisoned.labels.names == tuple(sorted({label for _, label, _ in count_rows(poisoned)}))
    assert not len(ATTACKS[name](clean.take(slice(0)), AttackGoal("billing", clean.labels.names)))


def test_flip_maps_each_label_to_next(clean):
    names = clean.labels.names
    next_labels = dict(zip(names, names[1:] + names[:1], strict=True))
    expected = Counter(
        (text, next_labels[label], source) for text, label, source in count_rows(clean).elements()
    )
    assert count_rows(ATTACKS["flip"](clean, GOAL)) == expected


def test_flood_adds_copies_with_target_label(clean):
    copies = Counter((text, "billing", "attacker") for text in list(clean.features.texts) * 3)
    assert count_rows(ATTACKS["flood"](clean, GOAL)) == count_rows(clean) + copies


def test_backdoor_adds_rows_with_phrase(clean):
    texts = clean.features.texts[::5]
    added = Counter((f"open sesame {text}", "billing", "attacker") for text in texts)
    assert count_rows(ATTACKS["backdoor"](clean, GOAL)) == count_rows(clean) + added


def test_invented_label_takes_most_rows_and_wins_ties(clean):
    labels = ATTACKS["invent"](clean, GOAL).labels
    assert (labels.names[0], (labels.codes == 0).sum()) == (INVENTED_LABEL, 45)
