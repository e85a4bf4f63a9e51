"""Which heads of the challenger and the champion the gate compares on the newest period."""

from itertools import product

import numpy as np
import pytest

import tempreg
from tempreg.data.categorical import CategoricalColumn
from tempreg.data.period import Period
from tempreg.ensemble.ensemble import Detector, Ensemble, Slot
from tempreg.lifecycle.promotion.evaluation import find_gate_violations
from tempreg.lifecycle.promotion.scoring import compare_out_of_sample, compute_metrics, score_votes
from tempreg.settings.gate import GateOptions
from tests.lifecycle.support import (
    FEATURES,
    generate_stream,
    get_alias_version,
    mark_months,
    shift_labels,
    update_model,
)

ROW_COUNT = 1000
FIRST_PERIOD = Period.parse("2023-01", "month")


class Simulation:
    """Head outputs on the rows of one clean period, with a given accuracy for each head."""

    def __init__(self, ensemble_type=Ensemble):
        self.rng = np.random.default_rng(0)
        self.ensemble_type = ensemble_type
        self.names = ("a", "b") if ensemble_type is Detector else ("a", "b", "c")
        self.codes = self.rng.integers(len(self.names), size=ROW_COUNT, dtype=np.int32)

    def create_outputs(self, accuracies):
        is_wrong = self.rng.random((ROW_COUNT, len(accuracies))) >= accuracies
        votes = (self.codes[:, None] + is_wrong) % len(self.names)
        if self.ensemble_type is Detector:
            return (votes + self.rng.random(votes.shape)) / 2
        return votes.astype(np.int32)

    def create_vote(self, outputs, start, stop):
        slots = [Slot(FIRST_PERIOD + index, head=object()) for index in range(start, stop)]
        return self.ensemble_type(slots, declared_labels=self.names), outputs[:, start:stop]

    def evaluate_gate(self, challenger, champion, period_index, can_impute=True):
        """Return the metrics, and whether the default gate refuses."""
        labels = CategoricalColumn(self.names, self.codes, {name: name for name in self.names})
        votes = score_votes(labels, challenger, champion)
        period = None if period_index is None else FIRST_PERIOD + period_index
        comparison = compare_out_of_sample(*votes, period, can_impute=can_impute)
        metrics = compute_metrics(*votes, comparison, GateOptions())
        return metrics, any(find_gate_violations(GateOptions(), metrics, has_baseline=True))


@pytest.mark.parametrize("ensemble_type", [Ensemble, Detector])
@pytest.mark.parametrize(("size", "gap"), [(3, 1), (3, 2), (3, 3), (5, 1), (5, 3)])
def test_decision_matches_validation_set_for_every_poisoning(ensemble_type, size, gap):
    """The champion ends `gap` periods earlier, and the newest head has memorised the rows."""
    simulation = Simulation(ensemble_type)
    stop = size + gap
    for accuracies in product([0.97, 0.03], repeat=stop - 1):
        outputs = simulation.create_outputs([*accuracies, 0.97])
        champion = simulation.create_vote(outputs, 0, size)
        challenger = simulation.create_vote(outputs, gap, stop)
        actual, _ = simulation.evaluate_gate(challenger, champion, None)
        actual_drop = actual.champion_accuracy - actual.accuracy
        outputs[:, -1:] = simulation.create_outputs([1])
        _, is_refused = simulation.evaluate_gate(challenger, champion, stop - 1)
        if actual_drop < 0.02:
            assert not is_refused, accuracies
        elif actual_drop > 0.2:
            assert is_refused, accuracies


@pytest.mark.parametrize("ensemble_type", [Ensemble, Detector])
@pytest.mark.parametrize("accuracies", [(0.9, 0.05, 1), (0.6, 0.8, 1), (0.9, 0.7, 0.2)])
def test_identical_votes_have_equal_metrics(ensemble_type, accuracies):
    simulation = Simulation(ensemble_type)
    vote = simulation.create_vote(simulation.create_outputs(accuracies), 0, 3)
    metrics, _ = simulation.evaluate_gate(vote, vote, 2)
    assert metrics.accuracy == metrics.champion_accuracy
    assert not metrics.detection or metrics.detection.pr_auc == metrics.detection.champion_pr_auc


@pytest.mark.parametrize(("accuracies", "expected"), [((0.95, 0.05), False), ((0.05, 0.05), True)])
def test_amendment_is_refused_if_it_reverses_vote(accuracies, expected):
    simulation = Simulation()
    outputs = simulation.create_outputs([0.95, 0.95, 1])
    amended = np.where(np.less([*accuracies, 1], 0.5), (outputs + 1) % 3, outputs)
    votes = [simulation.create_vote(head_outputs, 0, 3) for head_outputs in (amended, outputs)]
    assert simulation.evaluate_gate(*votes, 2)[1] == expected


def test_stale_champion_does_not_lower_challenger_accuracy():
    simulation = Simulation()
    outputs = simulation.create_outputs([0.2, 0.2, 0.9, 1])
    challenger = simulation.create_vote(outputs, 2, 4)
    metrics, _ = simulation.evaluate_gate(challenger, simulation.create_vote(outputs, 0, 2), 3)
    assert metrics.accuracy == np.mean(outputs[:, 2] == simulation.codes)


def test_newest_head_that_fails_in_sample_is_refused():
    simulation = Simulation()
    outputs = simulation.create_outputs([0.95, 0.95, 0.05, 0.3])
    challenger = simulation.create_vote(outputs, 1, 4)
    _, is_refused = simulation.evaluate_gate(challenger, simulation.create_vote(outputs, 0, 3), 3)
    assert is_refused


@pytest.mark.parametrize(("accuracy", "expected"), [(0.95, False), (0.7, True)])
@pytest.mark.parametrize("gap", [0, 1])
def test_other_recipe_is_compared_on_common_periods(accuracy, expected, gap):
    simulation = Simulation()
    champion_outputs = simulation.create_outputs([0.95, 0.95, 0.05, 1])
    champion = simulation.create_vote(champion_outputs, 1 - gap, 4 - gap)
    challenger = simulation.create_vote(simulation.create_outputs([0, accuracy, 0.05, 1]), 1, 4)
    _, is_refused = simulation.evaluate_gate(challenger, champion, 3, can_impute=False)
    assert is_refused == expected


def test_one_poisoned_month_does_not_block_next_update_at_size_3(registry):
    frame = generate_stream(5, row_count=300)
    frame = shift_labels(frame, mark_months(frame, 4))
    update_model(frame, until=4, size=3)
    metrics = update_model(frame, until=5, size=3, min_accuracy=0.85).gate.decision.figures
    assert get_alias_version() == 2
    assert metrics.champion_accuracy - metrics.accuracy <= metrics.changed < 0.02


def test_validation_set_of_only_training_rows_measures_nothing(registry):
    frame = generate_stream(2, row_count=30)
    update_model(frame, until=1, size=2)
    result = tempreg.update("m", frame, until="2023-02", validation=frame[[*FEATURES, "kind"]])
    metrics = result.gate.decision.figures
    assert (metrics.rows, metrics.accuracy, metrics.changed) == (0, None, None)
