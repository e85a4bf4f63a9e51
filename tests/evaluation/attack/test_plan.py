from tempreg.data.period import Period
from tempreg.evaluation.attack.plan import generate_scenarios
from tempreg.settings.evaluation import AttackOptions

PERIODS = Period("index", 0).through(Period("index", 4))


def test_budgets_increase_up_to_deployment_length():
    ranges = [
        (scenario.threat[0], "".join(map(str, scenario.poisoned_periods)))
        for scenario in generate_scenarios(AttackOptions(earliness=9, duration=2), PERIODS)
    ]
    assert ranges[:5] == [("e", "01234"[-budget:]) for budget in range(1, 6)]
    assert ranges[5:] == [("d", periods) for periods in ("0", "2", "4", "01", "12", "34")]
