"""The output columns of a prediction, shared by registered models and the estimator."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from tempreg.ensemble.ensemble import ABSTAIN, Detector, Ensemble
from tempreg.ensemble.metrics import is_certified
from tempreg.errors import InputError
from tempreg.settings.base import format_flag
from tempreg.settings.prediction import PredictOptions

PREDICTION = "prediction"
CERTIFICATES = ("certified_earliness", "certified_duration", "certified_periods")
CERTIFIED_SOURCES = "certified_sources"
SCORE = "score"
SCORE_BOUNDS = ("score_low", "score_high")
RUNNER_UP = "uncertified_runner_up"


def build_prediction_columns(
    ensemble: Ensemble, outputs: NDArray[Any], options: PredictOptions, label_values: NDArray[Any]
) -> dict[str, NDArray[Any]]:
    """Return the prediction columns for the heads' `outputs`.

    `label_values` has one value for each of `ensemble.labels`, then the value for an abstention.
    """
    _check_options_supported(ensemble, options)
    votes = ensemble.convert_to_votes(outputs, options.threshold)
    certificates = ensemble.certify_votes(votes, options.lost_sources)
    label = certificates.label
    if min_radii := options.min_radii:
        label = np.where(is_certified(certificates, min_radii), label, ABSTAIN)
    columns = {PREDICTION: label_values[label]}
    for name, radius in zip(certificates._fields[1:], certificates[1:], strict=True):
        columns[f"certified_{name}"] = radius
    if isinstance(ensemble, Detector):
        scores = ensemble.certify_scores(outputs, **options.score_threat)
        columns[SCORE] = scores.score
        if options.score_bounds:
            # Scores are in [0, 1], whatever the compromised heads output.
            columns |= zip(SCORE_BOUNDS, np.clip([scores.low, scores.high], 0, 1), strict=True)
    if options.details:
        shares = ensemble.compute_vote_shares(votes)
        columns |= _build_detail_columns(shares, certificates.label, label_values)
    return columns


def _check_options_supported(ensemble: Ensemble, options: PredictOptions) -> None:
    uses_scores = options.threshold is not None or options.score_bounds
    if uses_scores and ensemble.decision_threshold is None:
        option = "score_bounds" if options.score_bounds else "threshold"
        raise InputError(
            f"{format_flag(option)} is for a detector, and this model has no score. "
            "Train one with --positive LABEL."
        )
    uses_sources = options.min_sources or options.lost_sources or "sources" in options.score_threat
    if uses_sources and ensemble.group_count is None:
        raise InputError(
            "This model has no certificate against sources. Train one with --source-groups."
        )


def _build_detail_columns(
    shares: NDArray[np.float64], winners: NDArray[Any], label_values: NDArray[Any]
) -> dict[str, NDArray[Any]]:
    rival_shares = np.pad(shares, [(0, 0), (0, 1)])
    rival_shares[np.arange(len(shares)), winners] = 0
    runners_up = np.where(rival_shares.any(axis=1), rival_shares.argmax(axis=1), ABSTAIN)
    return {
        "uncertified_vote_share": shares.max(axis=1, initial=0),
        RUNNER_UP: label_values[runners_up],
        **{f"uncertified_score_{name}": shares[:, i] for i, name in enumerate(label_values[:-1])},
    }
