"""A scikit-learn classifier that votes over periods, and certifies its predictions."""

import warnings
from typing import Any, ClassVar, Self, Unpack

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy import sparse
from sklearn.base import BaseEstimator, ClassifierMixin, clone
from sklearn.utils import check_random_state, get_tags
from sklearn.utils.validation import (
    check_consistent_length,
    check_is_fitted,
    has_fit_parameter,
    validate_data,
)

from tempreg.data.categorical import parse_names
from tempreg.data.groups import UNLISTED, get_source_groups
from tempreg.data.in_memory import assign_periods, infer_table_schema
from tempreg.data.period import Period
from tempreg.data.rows import PeriodData
from tempreg.data.validation import check_declared
from tempreg.ensemble.ensemble import Detector
from tempreg.ensemble.label_votes import check_labels
from tempreg.ensemble.predictions import PREDICTION, build_prediction_columns
from tempreg.errors import InputError
from tempreg.estimators.inputs import (
    FeatureEncoder,
    PassThroughEncoder,
    check_targets,
    infer_named_schema,
    infer_positional_schema,
    is_texts,
    select_inputs,
)
from tempreg.estimators.rolling import (
    ClassValues,
    PeriodRows,
    RollingVote,
    check_label_dtype,
    choose_end_period,
    infer_period_unit,
    split_periods_by_group,
)
from tempreg.heads.custom.estimator import EstimatorLearner
from tempreg.heads.custom.inputs import UserRows
from tempreg.io.cells import format_cell
from tempreg.settings.base import check_option_names
from tempreg.settings.commands import document_options, validate_options
from tempreg.settings.keywords import PredictorPredictKeywords
from tempreg.settings.prediction import PredictOptions
from tempreg.settings.recipe import Recipe, VotingOptions
from tempreg.settings.runtime import RuntimeOptions


class TemporalAggregationClassifier(ClassifierMixin, BaseEstimator):  # type: ignore[misc]
    """A plurality vote of one head per period.

    Parameters
    ----------
    estimator
        A classifier or pipeline to clone for each head. By default, heads come from `learner`.
        Put all preprocessing inside it: a step that is fitted on all periods voids certificates.
    size, coverage, lag
        Heads in the vote, periods that each trains on, and newest periods kept out of the vote.
    filter_periods
        Let only the heads vote whose periods resemble most others. Needs a built-in learner.
    period
        hour, day, week, month, quarter, year or index. By default month, or index if `time` holds
        small numbers.
    until
        The period at which the vote ends. By default, the last finished one. If that vote would
        have no rows, it ends at the newest row's period, and predicts but does not certify.
    labels
        Every possible label, in tie order. Without it, certificates allow for invented labels.
    positive, threshold
        Make it a detector of this label against the rest, which flags scores above `threshold`.
    source_groups
        Fit each period's heads to this many groups of `sources`, or to each source of a list, and
        certify predictions against dishonest sources.
    learner, encoder, text, embeddings
        For built-in learners: the learner, the text encoder, a DataFrame's columns of text, and
        whether the columns of `X` share one scale.
    features
        For built-in learners: a DataFrame's columns of numbers, categories and embeddings, read as
        ``tempreg update`` reads them. By default every column, or with `text`, none.
    options
        Other options of ``tempreg update`` that shape a head, such as ``{"timezone": "CET"}``.
        ``"categorical"`` lists columns that are categories, by name or position. Any other column
        of a DataFrame is typed by its values, as in a file.
    random_state
        With a head's period, it gives every ``random_state`` in that head's clone.

    Attributes
    ----------
    classes_
        The labels, sorted.
    until_ : Period
        The period at which the vote ends.
    ensemble_ : Ensemble
        Its ``slots`` hold each period's head, or the reason why it abstains.
    unused_rows_ : int
        Rows of the last call with no time, an unusable label, or a period outside the windows.
    """

    __metadata_request__fit: ClassVar = {"time": True, "sources": True}
    __metadata_request__partial_fit: ClassVar = {"time": True, "sources": True}

    def __init__(
        self,
        estimator: Any = None,
        *,
        size: int = 12,
        coverage: int = 1,
        lag: int = 0,
        filter_periods: bool = False,
        period: str | None = None,
        until: Any = None,
        labels: Any = None,
        positive: Any = None,
        threshold: float | None = None,
        source_groups: Any = None,
        learner: str | None = None,
        encoder: str | None = None,
        text: Any = None,
        features: Any = None,
        embeddings: bool = False,
        options: dict[str, Any] | None = None,
        random_state: Any = 0,
    ) -> None:
        self.estimator = estimator
        self.size = size
        self.coverage = coverage
        self.lag = lag
        self.filter_periods = filter_periods
        self.period = period
        self.until = until
        self.labels = labels
        self.positive = positive
        self.threshold = threshold
        self.source_groups = source_groups
        self.learner = learner
        self.encoder = encoder
        self.text = text
        self.features = features
        self.embeddings = embeddings
        self.options = options
        self.random_state = random_state

    def fit(self, X: Any, y: Any, time: Any = None, sources: Any = None) -> Self:
        """Fit a head to each period of the vote.

        Parameters
        ----------
        X : array of shape (rows, features), DataFrame, or list of texts
        y, time, sources : array of shape (rows,)
            Without `time`, all rows are one period. With `sources`, each head leaves out those
            that differ from most others in its window.
        """
        if hasattr(self, "until_"):
            del self.until_
        self._advance(X, y, time, sources)
        self._require_heads()
        is_mostly_empty = len(self.ensemble_.voting_columns) * 2 < len(self.ensemble_.columns)
        if is_mostly_empty and self.unused_rows_ * 2 > len(np.asarray(y)):
            warnings.warn(
                f"The vote ends at {self.until_}, where most heads abstain and most rows are left "
                "out. Give the last period to train on as `until`.",
                stacklevel=2,
            )
        return self

    def partial_fit(
        self, X: Any, y: Any, classes: Any = None, time: Any = None, sources: Any = None
    ) -> Self:
        """Add the period after `until_`, and let the oldest head leave the vote.

        The first call is like `fit`. Later ones need no `time`, and use no other period's rows;
        for a period without rows, give none. `classes` only adds to ``classes_``: it is `labels`
        that certificates rely on.
        """
        self._advance(X, y, time, sources, () if classes is None else classes)
        return self

    def predict(self, X: Any) -> NDArray[Any]:
        """Return the winner of each row's vote."""
        outputs = self._compute_outputs(X)
        return np.asarray(self.classes_[self._compute_winners(outputs)])

    def predict_proba(self, X: Any) -> NDArray[np.float64]:
        """Return each class's share of the votes, or a detector's score, by row and class.

        These are not certified.
        """
        outputs = self._compute_outputs(X)
        ensemble = self.ensemble_
        shares = np.zeros((len(outputs), len(self.classes_)))
        if isinstance(ensemble, Detector):
            score = ensemble.certify_scores(outputs).score
            shares[:, self._class_indices] = np.stack([1 - score, score], axis=1)
            return shares
        shares[:, self._class_indices] = ensemble.compute_vote_shares(outputs)
        # Ties go by the labels' text, which need not be the order that `argmax` follows.
        winners = self._compute_winners(outputs)
        tied_rows = np.flatnonzero(shares.argmax(axis=1) != winners)
        tied_cells = tied_rows, winners[tied_rows]
        shares[tied_cells] = np.nextafter(shares[tied_cells], 1)
        return shares

    @document_options("Predictor.predict")
    def certify(self, X: Any, **options: Unpack[PredictorPredictKeywords]) -> pd.DataFrame:
        """Return each row's ``prediction`` and certified radii, as a registered model does."""
        predict_options = PredictOptions.from_options(
            validate_options("Predictor.predict", options)
        )
        outputs = self._compute_outputs(X)
        if self._ends_by_rows:
            raise InputError(
                "This vote ends where its rows do, which an attacker could move, so it certifies "
                f"nothing. Fit it with until={str(self.until_)!r}."
            )
        label_values = np.array([*self.classes_[self._class_indices].tolist(), None], object)
        columns = build_prediction_columns(self.ensemble_, outputs, predict_options, label_values)
        if None not in columns[PREDICTION]:
            columns[PREDICTION] = columns[PREDICTION].astype(self.classes_.dtype)
        return pd.DataFrame(columns, X.index if isinstance(X, pd.DataFrame | pd.Series) else None)

    def _compute_winners(self, outputs: NDArray[Any]) -> NDArray[np.intp]:
        """Return each row's prediction, as an index into ``classes_``."""
        certificates = self.ensemble_.certify_votes(self.ensemble_.convert_to_votes(outputs))
        return np.asarray(self._class_indices[certificates.label])

    def _collect_options(self, sources: Any) -> dict[str, Any]:
        """Gather the parameters and `options`, under the names of ``tempreg update``."""
        options = self.options or {}
        check_option_names(options, Recipe, RuntimeOptions)
        parameters = {
            name: value for name, value in self.get_params(deep=False).items() if value is not None
        }
        if self.coverage == 1:  # the default, which `options` may replace
            del parameters["coverage"]
        source = None if sources is None else "sources"
        return {**options, **parameters, "source": source}

    def _configure(self, X: Any, y: Any, time: Any, sources: Any) -> None:
        """Infer the recipe, and create an empty vote."""
        options = self._collect_options(sources)
        declared = list(options.get("labels", ()))
        positive = None if options.get("positive") is None else format_cell(options["positive"])
        recipe = Recipe.from_options(
            options | {"labels": list(map(format_cell, declared)), "positive": positive}
        )
        recipe.check_learner_options(
            *([] if self.estimator is None else [type(self.estimator).__name__])
        )
        recipe.check_compatibility(voting := VotingOptions.from_options(options))
        check_declared(recipe)
        # Predictions have the dtype of `y`, unless a negative label such as "not 3" makes it text.
        can_become_text = positive is not None and np.asarray(y).dtype.kind in "iuf"
        recipe = recipe.replace(integer_labels=None if can_become_text else False)
        if sources is not None:
            check_consistent_length(X, sources)
        origins = None
        if time is None:
            recipe = recipe.replace(period=options.get("period", "index"))
        else:
            check_consistent_length(X, y, time)
            groups = _assign_groups(sources, len(time), recipe)
            if "period" not in options:
                recipe = recipe.replace(period=infer_period_unit(time, groups, recipe))
            origins = (time, groups)
            recipe = infer_table_schema(None, recipe, *origins)
        is_named = bool(recipe.features) or recipe.features_except is not None
        self._has_named_columns = is_named and self.estimator is None
        runtime = RuntimeOptions.from_options(options)
        learner = None
        self._encoder: FeatureEncoder | PassThroughEncoder
        if self.estimator is not None:
            learner = self._create_estimator_learner(recipe)
            self._encoder = PassThroughEncoder(X, recipe, origins)
        else:
            if is_named:
                recipe = infer_named_schema(X, recipe, origins, (y, time, sources))
            else:
                recipe = infer_positional_schema(
                    X, recipe, embeddings=self.embeddings, origins=origins
                )
                recipe = recipe.with_default_learner(0 if recipe.text else _count_columns(X))
            self._encoder = FeatureEncoder(recipe, runtime)
        self._recipe = recipe
        self._vote = RollingVote(recipe, voting, runtime, learner)
        self._class_values = ClassValues(declared)

    def _create_estimator_learner(self, recipe: Recipe) -> EstimatorLearner:
        if (
            recipe.source
            and not recipe.source_groups
            and not has_fit_parameter(self.estimator, "sources")
        ):
            raise InputError(
                "This estimator takes no `sources`. Wrap it in TrustedSourcesClassifier."
            )
        if self.filter_periods:
            raise InputError(
                "filter_periods compares the features of the built-in learners. "
                "Give `learner` instead of `estimator`, or leave the filter off."
            )
        seed = int(check_random_state(self.random_state).randint(2**31))
        return EstimatorLearner(clone(self.estimator), recipe, seed)

    def _advance(self, X: Any, y: Any, time: Any, sources: Any, classes: Any = ()) -> None:
        is_first = not hasattr(self, "until_")
        if is_first:
            self._configure(X, y, time, sources)
        elif (sources is None) != (self._recipe.source is None):
            raise InputError("Give `sources` in every call, or in none.")
        if is_first or len(y):
            X = self._encoder.prepare_input(X, is_request=False)
            X = self._validate_input(X, reset=is_first)
        y = check_targets(X, y)
        check_consistent_length(y, time, sources)
        groups = _assign_groups(sources, len(y), self._recipe)
        end, period_rows, times = self._assign_periods(time, groups, is_first=is_first)
        if is_first and not self._recipe.labels:
            check_label_dtype(y, split_periods_by_group(period_rows, groups))

        y, is_usable = self._class_values.conform_labels(y)
        is_usable &= groups != UNLISTED
        usable_rows = {period: rows[is_usable[rows]] for period, rows in period_rows.items()}
        unsealed = self._vote.select_unsealed(end, usable_rows)
        self._class_values.add_labels(y[is_usable], classes)
        user_rows = UserRows(X, y, None if sources is None else np.asarray(sources))
        # Groups are encoded separately, since the dtypes that pandas infers affect the row order.
        encode = self._encoder.encode_period
        encoded = [
            {
                period: encode(period, user_rows.take(rows), times[rows])
                for period, rows in group.items()
            }
            for group in split_periods_by_group(unsealed, groups)
        ]
        if is_first:
            spellings = [
                {period: data.labels.spellings for period, data in group.items()}
                for group in encoded
            ]
            check_labels(self._recipe, spellings)
        periods = {
            period: PeriodData.join([group[period] for group in encoded if period in group])
            for period in unsealed
        }
        self.ensemble_ = self._vote.advance(end, periods, self._class_values.declared_spellings)
        self._encoder.set_heads(self.ensemble_.voting_heads)
        self.until_: Period = end
        self.unused_rows_ = len(y) - sum(map(len, unsealed.values()))
        self.classes_, self._class_indices = self._class_values.resolve_classes(self.ensemble_)

    def _assign_periods(
        self, time: Any, groups: NDArray[np.int32], *, is_first: bool
    ) -> tuple[Period, PeriodRows, NDArray[np.int64]]:
        """Return the new end of the vote, the rows of each period, and each row's time."""
        if time is None:
            end = self._choose_first_end([]) if is_first else self.until_ + 1
            # An index period is its rows' time, whether or not that was given.
            times = np.full(len(groups), end.ordinal * (end.unit == "index"))
            return end, {end: np.arange(len(groups))}, times
        self._recipe = infer_table_schema(None, self._recipe, time, groups)
        period_rows, times = assign_periods(time, groups, self._recipe)
        end = self._choose_first_end(list(period_rows)) if is_first else self.until_ + 1
        if not is_first and period_rows and end not in period_rows:
            raise InputError(
                f"The next period is {end}, and no row is in it. To skip it, pass no rows."
            )
        return end, period_rows, times

    def _choose_first_end(self, periods: list[Period]) -> Period:
        if self.until is None:
            end, self._ends_by_rows = choose_end_period(periods, self._recipe, self._vote.schedule)
            return end
        self._ends_by_rows = False
        return Period.parse(self.until, self._recipe.period)

    def _validate_input(self, X: Any, *, reset: bool) -> Any:
        """Check the columns of `X`, and return it in a form that supports row indexing."""
        if self._has_named_columns:
            return select_inputs(X, self._recipe)
        if self.estimator is None and not self._recipe.inputs:
            return validate_data(self, X, reset=reset, ensure_all_finite=False)
        if sparse.issparse(X):
            X = X.tocsr()
        elif not isinstance(X, pd.DataFrame | pd.Series):
            X = np.asarray(X, object if is_texts(X) else None)
        if X.ndim > 1 and not self._recipe.text:
            validate_data(self, X, reset=reset, skip_check_array=True)
        return X

    def _compute_outputs(self, X: Any) -> NDArray[Any]:
        check_is_fitted(self, "until_")
        self._require_heads()
        X = self._encoder.prepare_input(X, is_request=True)
        X = self._validate_input(X, reset=False)
        return self.ensemble_.compute_outputs(self._encoder.encode_request(X))

    def _require_heads(self) -> None:
        slots = self.ensemble_.slots
        if not self.ensemble_.heads:
            reasons = "; ".join(list(dict.fromkeys(str(slot.reason) for slot in slots[::-1]))[:3])
            raise InputError(
                f"Every head of {slots[0].period}..{slots[-1].period} abstains ({reasons}). "
                "Check `time`, `until` and `lag`: a head needs more than one class, in enough rows."
            )

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        estimator_tags = None if self.estimator is None else get_tags(self.estimator).input_tags
        tags.input_tags.allow_nan = estimator_tags is None or estimator_tags.allow_nan
        tags.input_tags.sparse = estimator_tags is not None and estimator_tags.sparse
        return tags


def _count_columns(X: Any) -> int:
    shape = getattr(X, "shape", None) or np.asarray(X).shape
    return int(shape[-1]) if shape else 0


def _assign_groups(sources: Any, row_count: int, recipe: Recipe) -> NDArray[np.int32]:
    """Return each row's source group. Without groups, that is 0."""
    return (
        get_source_groups(parse_names(sources), recipe)
        if recipe.source_groups
        else np.zeros(row_count, np.int32)
    )
