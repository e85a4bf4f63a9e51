import pytest

from tempreg.data.period import Period
from tempreg.ensemble.builder import list_voting_windows
from tempreg.ensemble.schedule import Schedule


@pytest.mark.parametrize(
    ("schedule", "expected"),
    [
        (Schedule(1, 3, 0), ["7", "", "9"]),
        (Schedule(2, 3, 0), ["67", "7", "9"]),
        (Schedule(3, 2, 2), ["456", "567"]),
    ],
)
def test_window_contains_only_covered_nonempty_periods(schedule, expected):
    until = Period("index", 9)
    actual = list_voting_windows(schedule, until, lambda period: str(period).strip("8") or None)
    assert ["".join(window.inputs) for window in actual] == expected
    assert str(schedule.list_periods(until)[0]) == expected[0][0]
