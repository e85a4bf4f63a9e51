"""Fitting a linear head: scale the rows, solve, and fold the scaling into the weights.

Each solver is a module that is named as ``--learner`` names it. It has a deterministic
``fit(tensors, options) -> (weights, bias)``, with tensors of shapes (columns, labels) and
(labels,), and `STANDARDIZE_AND_BALANCE`, the default of those two options.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from importlib import import_module
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from tempreg.compute.device import use_deterministic_torch
from tempreg.data.categorical import CategoricalColumn
from tempreg.data.rows import PeriodData
from tempreg.errors import InputError
from tempreg.heads.base import CannotFitError
from tempreg.heads.linear.design import DesignMatrix
from tempreg.heads.linear.head import LinearHead
from tempreg.heads.linear.tensors import TrainingTensors
from tempreg.settings.recipe import Recipe
from tempreg.settings.runtime import RuntimeOptions

MAX_SUBCLASSES = 64
MIN_SUBCLASS_ROWS = 5
"""Limits on a detector's subclasses of the negative label. Rarer labels share one subclass."""

_TOO_EXTREME = "values too extreme to fit"


@dataclass(frozen=True)
class LinearLearner:
    """The learners lda, logistic and adamw."""

    options: Recipe
    relative_tolerance: float = 0
    """See `TrainingTensors`. It is 0 for heads that are stored."""
    is_thread_safe = True
    uses_gpu = True
    filters_sources = False

    def fit(
        self, data: PeriodData, weights: NDArray[np.float64], runtime: RuntimeOptions
    ) -> LinearHead:
        """Fit a head. Its bits do not depend on the number of threads."""
        return self._fit(data, data.labels.codes, weights, runtime)

    def fit_with_subclasses(
        self,
        data: PeriodData,
        subclasses: CategoricalColumn,
        weights: NDArray[np.float64],
        runtime: RuntimeOptions,
    ) -> LinearHead:
        """Fit a detector's head. Only lda models the `subclasses`, at no extra cost."""
        if self.options.learner != "lda":
            return self.fit(data, weights, runtime)
        return self._fit(
            data, _assign_subclass_columns(data.labels.codes == 1, subclasses), weights, runtime
        )

    def _fit(
        self,
        data: PeriodData,
        columns: NDArray[np.integer[Any]],
        weights: NDArray[np.float64],
        runtime: RuntimeOptions,
    ) -> LinearHead:
        """Fit a head whose weights have a column for each value in `columns`."""
        solver = import_module(f"tempreg.heads.linear.{self.options.learner}")
        standardize, balance = (
            solver.STANDARDIZE_AND_BALANCE if choice is None else choice
            for choice in (self.options.standardize, self.options.balance)
        )
        codes = data.labels.codes
        with np.errstate(all="ignore"):
            design = DesignMatrix.from_features(data.features, weights, standardize)
        if not design.is_varying.any():
            raise CannotFitError("the same features in every row")
        if not (np.isfinite(design.scale).all() and design.scale.all()):
            raise CannotFitError(_TOO_EXTREME)
        if balance:
            weights = weights / np.bincount(codes, weights)[codes]

        is_detector = self.options.positive is not None
        with _use_fitting_device(data, runtime) as device:
            tensors = TrainingTensors(
                torch.as_tensor(design.matrix, device=device),
                torch.tensor(columns, dtype=torch.int64, device=device),
                torch.tensor(weights / weights.mean(), dtype=torch.float32, device=device),
                int(columns.max()) + 1,
                int(data.digest[:15], 16),
                *design.widths,
                is_detector,
                self.relative_tolerance,
            )
            solution = [part.cpu().numpy() for part in solver.fit(tensors, self.options)]
        if is_detector:  # Take out the window's base rate.
            totals = np.bincount(codes, weights)
            solution[1] = solution[1] - np.log(totals.repeat([tensors.class_count - 1, 1]))
        with np.errstate(all="ignore"):
            head = design.build_head(data.labels, *solution)
        if not all(np.isfinite(array).all() for array in head.to_arrays().values()):
            raise CannotFitError(_TOO_EXTREME)
        return head


@contextmanager
def _use_fitting_device(data: PeriodData, runtime: RuntimeOptions) -> Iterator[torch.device]:
    """Yield the device, on one thread, since the order of a sum depends on how many share it."""
    try:
        with use_deterministic_torch(runtime.replace(threads=1)) as device, torch.inference_mode():
            yield device
    except torch.linalg.LinAlgError:  # type: ignore[attr-defined]
        raise CannotFitError(_TOO_EXTREME) from None
    except torch.OutOfMemoryError:
        # The head must not abstain, since free memory depends on more than its own rows.
        raise InputError(
            f"The GPU ran out of memory while fitting a head to {len(data):,} rows. "
            "Run again with --device cpu."
        ) from None


def _assign_subclass_columns(
    is_positive: NDArray[np.bool_], subclasses: CategoricalColumn
) -> NDArray[np.intp]:
    """Give each common subclass a column, the rare ones one, and positive rows the last."""
    counts = np.bincount(subclasses.codes[~is_positive], minlength=len(subclasses.names))
    rank = np.argsort(-counts, kind="stable").argsort()
    rank[(rank >= MAX_SUBCLASSES) | (counts < MIN_SUBCLASS_ROWS)] = MAX_SUBCLASSES - 1
    return np.unique(
        np.where(is_positive, MAX_SUBCLASSES, rank[subclasses.codes]), return_inverse=True
    )[1]
