"""The arithmetic of size, lag and coverage: which heads vote, and which periods each trains on."""

from typing import NamedTuple, Self

from tempreg.data.period import Period
from tempreg.settings.recipe import TrainingOptions, VotingOptions


class Schedule(NamedTuple):
    """The dimensions of an ensemble. They never depend on rows, which an attacker controls."""

    coverage: int
    """The number of consecutive periods that each head trains on."""
    size: int = 1
    """The number of heads that vote."""
    lag: int = 0
    """The number of newest periods that are excluded from the vote."""

    @classmethod
    def from_settings(cls, method: TrainingOptions, voting: VotingOptions) -> Self:
        """Create the schedule for a model's settings."""
        return cls(method.coverage, voting.size, voting.lag)

    def list_head_periods(self, until: Period) -> list[Period]:
        """Return the last period of each head in the vote that ends at `until`, oldest first."""
        newest = until - self.lag
        return (newest - self.size + 1).through(newest)

    def list_window_periods(self, end: Period) -> list[Period]:
        """Return the periods that the head which ends at `end` trains on."""
        return (end - self.coverage + 1).through(end)

    @property
    def length(self) -> int:
        """The number of periods from the oldest training period to the end of the vote."""
        return self.lag + self.size + self.coverage - 1

    def list_periods(self, until: Period) -> list[Period]:
        """Return the `length` periods that end at `until`."""
        return (until - self.length + 1).through(until)

    def __str__(self) -> str:
        return f"coverage {self.coverage}, size {self.size}, lag {self.lag}"
