"""Isolating the rows on which a custom estimator raises, so that all other rows get their vote.

Otherwise one outsider's row, or one poisoned head, could stop every update and prediction.
"""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tempreg.data.features import Features
from tempreg.errors import InputError

REMEDY = (
    "If values are missing or categories are new, give it an imputer, or an encoder that ignores "
    "unknown categories."
)


class RetryTimeoutError(InputError):
    """Isolating the rows took longer than `limit_retry_time` allows. No row gets a vote."""


@dataclass
class _RetryBudget:
    seconds: float


_retry_budget: ContextVar[_RetryBudget] = ContextVar("retry_budget")


@contextmanager
def limit_retry_time(seconds: float) -> Iterator[None]:
    """Raise `RetryTimeoutError` once this thread has spent `seconds` on retries, over all heads.

    Giving up on only the remaining rows would let one row take another row's vote away.
    """
    token = _retry_budget.set(_RetryBudget(seconds))
    try:
        yield
    finally:
        _retry_budget.reset(token)


@contextmanager
def track_retry() -> Iterator[None]:
    """Charge the duration of one additional call of an estimator to the limit, if there is one."""
    budget = _retry_budget.get(_RetryBudget(math.inf))
    if budget.seconds <= 0:
        raise RetryTimeoutError(
            f"The model's estimator raises an error on too many of these rows. Send fewer. {REMEDY}"
        )
    start = time.monotonic()
    try:
        yield
    finally:
        budget.seconds -= time.monotonic() - start


def predict_rows(
    predict: Callable[[Features], NDArray[Any]],
    features: Features,
    rows: NDArray[np.intp],
    outputs: NDArray[Any],
) -> Exception | None:
    """Fill ``outputs[rows]``, except where `predict` raises for a single row, by bisection.

    Returns the last such error. That takes fewer than two calls for each row.
    """
    row_error = None
    pending = [rows] if len(rows) else []
    while pending:
        batch = pending.pop()
        batch_features = features if len(batch) == len(features) else features.take(batch)
        with nullcontext() if batch is rows else track_retry():
            try:
                outputs[batch] = predict(batch_features)
            except Exception as error:
                if len(batch) == 1:
                    row_error = error
                else:
                    pending += np.array_split(batch, 2)
    return row_error
