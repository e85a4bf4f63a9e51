"""The gate's rules, on fixed metrics."""

import pytest

from tempreg.lifecycle.promotion.evaluation import find_gate_violations
from tempreg.registry.records.state import Lookback, Metrics
from tempreg.settings.gate import GateOptions

METRICS = Metrics(accuracy=0.70, champion_accuracy=0.75, drop_error=0.02, changed=0.1, untrusted=1)


@pytest.mark.parametrize(
    ("gate", "changes", "expected"),
    [
        ({}, {}, []),
        (
            {},
            {"drop_error": 0.005},
            ["accuracy drops 5.0 points from the champion's, and at most 3.5 are allowed"],
        ),
        ({"max_drop": 0.05, "max_changed": 0.1, "min_accuracy": 0.7, "max_untrusted": 1}, {}, []),
        (
            {"max_drop": 0},
            {},
            ["accuracy drops 5.0 points from the champion's, and at most 0.0 are allowed"],
        ),
        (
            {"max_changed": 0.05},
            {},
            ["10.0% of predictions differ from the champion's, and --max-changed allows 5.0%"],
        ),
        ({"min_accuracy": 0.8}, {}, ["accuracy is 70.0%, below 80.0%, the lowest allowed"]),
        (
            {"min_recall": "a=b=0.5"},
            {"floors": {"recall of a=b": 0.4}},
            ["recall of a=b is 40.0%, below 50.0%, the lowest allowed"],
        ),
    ],
)
def test_violations_are_described(gate, changes, expected):
    assert (
        list(
            find_gate_violations(
                GateOptions.from_options(gate), METRICS.replace(**changes), has_baseline=True
            )
        )
        == expected
    )


@pytest.mark.parametrize(
    "gate",
    [{"min_accuracy": 0.1}, {"max_drop": 0.1}, {"max_changed": 0.9}, {"require": "periods=1:0.1"}],
)
def test_unmeasured_rule_is_violated(gate):
    (violation,) = find_gate_violations(
        GateOptions.from_options(gate), Metrics(), has_baseline=True
    )
    assert "could not be measured" in violation


@pytest.mark.parametrize(
    ("champion", "challenger", "chance", "gate", "expected"),
    [
        (0.95, 0.05, 0.50, {}, True),  # Reversed.
        (0.95, 0.50, 0.50, {}, True),  # One answer for every row.
        (1.00, 0.45, 0.10, {}, False),  # A hard task, whose rows the champion has memorised.
        (0.56, 0.44, 0.50, {}, False),  # Neither has learned anything.
        (0.95, 0.05, 0.50, {"max_drop": 1}, False),
    ],
)
def test_lookback_refuses_only_collapse(champion, challenger, chance, gate, expected):
    accuracies = {"accuracy": challenger, "champion_accuracy": champion, "chance": chance}
    lookback = Lookback(period="2023-05", rows=600, drop_error=0.02, **accuracies)
    assert (
        any(
            find_gate_violations(
                GateOptions.from_options(gate), Metrics(), has_baseline=True, lookback=lookback
            )
        )
        == expected
    )


def test_relative_rules_are_skipped_without_baseline():
    assert not list(
        find_gate_violations(GateOptions(max_drop=0, max_changed=0), METRICS, has_baseline=False)
    )
