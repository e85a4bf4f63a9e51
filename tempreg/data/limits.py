"""Limits on the input, set above real use.

An input that is beyond one as a whole is refused. A single row beyond one is rejected, and a
single window abstains, so that one period cannot block every update.
"""

MAX_TEXT_LENGTH = 100_000
"""Characters in a row's text."""
MAX_CLASSES = 2_000
"""Labels in a window."""
MAX_SOURCES = 10_000
"""Sources in a window."""
MAX_INPUT_PERIODS = 200_000
"""Periods that have rows."""
YEARS = range(1700, 2200)
"""A time outside these years is a placeholder or an error."""
