"""The result of `attack`."""

from collections import defaultdict
from collections.abc import Iterator

from pydantic import BaseModel, computed_field

from tempreg.formatting import format_count
from tempreg.result import Result

_BUDGET_FORMATS = {"earliness": "last {}", "duration": "{} in a row", "sources": "{sources}"}


class AttackTrial(BaseModel, frozen=True):
    """One attack in one scenario, against one defence. Counts are of test rows."""

    attack: str
    threat: str
    budget: int
    first_period: str
    defence: str
    success: float
    """The fraction of rows with the attacker's prediction, among those that lacked it before."""
    accuracy: float
    changed: int
    certified: int
    """Predictions that the clean deployment certified against this budget."""
    certified_changed: int


class AttackResult(Result):
    """The success rate of each attack against each defence."""

    period: str
    """The period that was predicted."""
    rows: int
    target: str
    accuracy: dict[str, float]
    """The accuracy of each defence without an attack."""
    trials: list[AttackTrial]
    notes: list[str]
    run_id: str

    @computed_field  # type: ignore[prop-decorator]
    @property
    def certified_changed(self) -> int:
        """Certified predictions that changed, over all trials. It must be 0."""
        return sum(trial.certified_changed for trial in self.trials)

    @property
    def ok(self) -> bool:
        """Whether every certificate held."""
        return not self.certified_changed

    def summary(self) -> str:
        """Tabulate the success rates at the minimum, median and maximum budget."""
        certified_count = sum(trial.certified for trial in self.trials)
        verdict = (
            f"{self.certified_changed:,} of {certified_count:,} certified predictions changed."
        )
        verdict = f"Every certificate held: {verdict}" if self.ok else verdict
        return "\n".join(
            [
                *self.notes,
                f"How often the attacker got the answer that they wanted, on the {self.rows:,} "
                f"rows of {self.period}. Lower is better.",
                f"Floods, backdoors and vendors promote the label {self.target!r}.",
                _format_line("attack, periods poisoned", list(self.accuracy)),
                *self._format_table(),
                _format_line(
                    "accuracy with no attack", [f"{a:.1%}" for a in self.accuracy.values()]
                ),
                verdict if self.ok else f"{verdict} That is a fault in tempreg: please report it.",
            ]
        )

    def _format_table(self) -> Iterator[str]:
        max_success: defaultdict[tuple[str, str, int, str], float] = defaultdict(float)
        budgets: dict[tuple[str, str], int] = {}
        for trial in self.trials:
            key = (trial.attack, trial.threat, trial.budget, trial.defence)
            max_success[key] = max(max_success[key], trial.success)
            budgets[trial.attack, trial.threat] = trial.budget
        for (attack, threat), max_budget in budgets.items():
            for budget in sorted({1, (max_budget + 1) // 2, max_budget}):
                success_rates = [
                    max_success[attack, threat, budget, defence] for defence in self.accuracy
                ]
                budget_text = _BUDGET_FORMATS[threat].format(
                    budget, sources=format_count(budget, "source")
                )
                yield _format_line(
                    f"{attack}, {budget_text}", [f"{rate:.1%}" for rate in success_rates]
                )


def _format_line(title: str, cells: list[str]) -> str:
    return f"{title:24}" + "".join(f"{cell:>15}" for cell in cells)
