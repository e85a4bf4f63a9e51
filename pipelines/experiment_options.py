"""What the multi-source experiment varies."""

from typing import Annotated

from pydantic import Field

from tempreg.settings.base import OneOrMany, Settings

REFERENCE_ROWS = 500

_Percent = Annotated[int, Field(ge=0, lt=100)]
_Count = Annotated[int, Field(ge=1)]


class Experiment(Settings):
    """The multi-source experiment."""

    corruptions: OneOrMany[str] = Field((), description="The attacks to try. By default, all.")
    sources: _Count = Field(20, description="How many sources there are.")
    percents: OneOrMany[_Percent] = Field(
        (0, 20, 40, 60, 80), description="Shares of corrupted sources to try, at --rows."
    )
    row_counts: OneOrMany[_Count] = Field(
        (100, 300, 1000, 3000), description="Rows in a source to try, at --percent."
    )
    rows: _Count = Field(1000, description="Rows in a source while the share varies.")
    percent: _Percent = Field(40, description="Share of corrupted sources while the rows vary.")
    test_rows: _Count = Field(5000, description="Clean rows on which errors are measured.")
    seeds: _Count = Field(3, description="Random draws at each point.")

    @property
    def points(self) -> list[tuple[int, int]]:
        """Each pair of a percentage and a number of rows that is tried."""
        by_share = {(percent, self.rows) for percent in self.percents}
        return sorted(by_share | {(self.percent, rows) for rows in self.row_counts})

    @property
    def rows_needed(self) -> int:
        """How many clean rows the largest trial draws."""
        return self.sources * max(self.rows, *self.row_counts) + self.test_rows + REFERENCE_ROWS
