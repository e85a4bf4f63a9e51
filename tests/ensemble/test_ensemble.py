from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tempreg.data.features import Features
from tempreg.data.period import Period
from tempreg.ensemble.ensemble import Ensemble, Slot
from tempreg.heads.linear.head import LinearHead
from tests.certifier.attacker import can_change, enumerate_attacks, find_winner

ROW = Features.from_embeddings(np.zeros((1, 1), np.float32))


def make_constant_head(spelling):
    """Return a head with two labels that always votes for `spelling`."""
    spellings = sorted([spelling, "zzz"], key=str.casefold)
    return LinearHead(
        labels=tuple(name.casefold() for name in spellings),
        spellings=tuple(spellings),
        weights=np.zeros((1, 2), np.float32),
        bias=np.array([name == spelling for name in spellings], np.float32),
        categories=np.empty(0, np.uint64),
        category_weights=np.empty((0, 2), np.float32),
    )


def make_ensemble(spellings, **options):
    heads = [spelling and make_constant_head(spelling) for spelling in spellings]
    return Ensemble([Slot(Period("index", i), head) for i, head in enumerate(heads)], **options)


def predict_spelling(ensemble):
    return ensemble.spellings[ensemble.certify(ROW).label[0]]


def test_ties_are_broken_by_code_point_or_declared_order():
    assert (
        predict_spelling(make_ensemble(["b", "A"]))
        == predict_spelling(make_ensemble(["A", "b"]))
        == "A"
    )
    assert predict_spelling(make_ensemble(["A", "b"], declared_labels=["zzz", "B", "a"])) == "B"


def test_observed_labels_do_not_close_label_set():
    assert make_ensemble("aaaaaa").certify(ROW).duration[0] == 2
    assert make_ensemble("aaaaaa", declared_labels=["a", "zzz"]).certify(ROW).duration[0] == 3


@pytest.mark.parametrize("spellings", [["SPAM", "spam", "spam"], ["spam", "spam", "SPAM"]])
def test_one_head_cannot_respell_a_certified_prediction(spellings):
    assert predict_spelling(make_ensemble(spellings)) == "spam"


def test_slots_must_be_consecutive():
    with pytest.raises(ValueError, match="one slot for each period"):
        Ensemble([Slot(Period("index", 0)), Slot(Period("index", 2))])


def test_covering_columns_are_clipped_at_both_ends():
    ensemble = make_ensemble("aaaaa", coverage=2)
    marked = ensemble.mark_covering_columns(Period("index", n) for n in (-2, -1, 4, 5))
    assert marked.tolist() == [True, False, False, False, True]


def test_vote_shares_count_only_voting_heads():
    ensemble = make_ensemble(["a", None, "b", "a", "c"], label_renames={"c": None})
    assert ensemble.compute_vote_shares(ensemble.compute_votes(ROW)).tolist() == [[2 / 3, 1 / 3, 0]]
    distances = np.zeros((5, 5))
    distances[2, :] = distances[:, 2] = 1
    filtered = replace(ensemble, distances=distances, thresholds=np.full((5, 5), 0.5))
    assert filtered.compute_vote_shares(filtered.compute_votes(ROW)).tolist() == [[1, 0, 0]]


@settings(derandomize=True, deadline=None, max_examples=150)
@given(
    spellings=st.lists(st.sampled_from([None, *"aabcd"]), min_size=1, max_size=6),
    label_renames=st.dictionaries(st.sampled_from("abc"), st.sampled_from([None, *"abde"])),
    declared_labels=st.sampled_from([(), ("d", "b", "a", "c", "zzz")]),
    coverage=st.integers(1, 2),
)
def test_certificates_after_relabelling_match_brute_force(
    spellings, label_renames, declared_labels, coverage
):
    ensemble = make_ensemble(
        spellings, label_renames=label_renames, declared_labels=declared_labels, coverage=coverage
    )
    mapped = [label_renames.get(spelling, spelling) for spelling in spellings]
    order = list(dict.fromkeys(filter(None, (label_renames.get(n, n) for n in declared_labels))))
    class_count = len(order) or None
    order = order or sorted({*filter(None, mapped), "zzz"})
    votes = tuple(order.index(name) if name else -1 for name in mapped)
    certificates = ensemble.certify(ROW)
    if find_winner(votes) < 0:
        assert certificates.label[0] == -1
        return
    assert predict_spelling(ensemble) == order[find_winner(votes)]
    for threat in ("earliness", "duration", "periods"):
        min_breaking_tau = next(
            tau
            for tau in range(1, 9)
            if any(
                can_change(votes, compromised, class_count)
                for compromised in enumerate_attacks(threat, tau, len(votes), coverage, 0)
            )
        )
        assert getattr(certificates, threat)[0] == min_breaking_tau - 1
