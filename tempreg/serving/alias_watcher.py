"""Keeping the version that an alias points at loaded, and checking that it is safe to serve."""

import json
import logging
import threading
import time
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tempreg.compute.hardware import get_gpu_name
from tempreg.data.features import Features
from tempreg.heads.custom.row_errors import limit_retry_time
from tempreg.io.storage.urls import format_cause
from tempreg.registry.feature_store import migrate_replaced_rows
from tempreg.registry.mlflow.versions import Version
from tempreg.registry.model import ModelHandle
from tempreg.registry.predictor import Predictor
from tempreg.registry.records.state import State, UnsafeCause
from tempreg.result import escape_control_characters
from tempreg.settings.learner import CustomEstimator
from tempreg.settings.prediction import PredictOptions

_POLL_SECONDS = 1.0
_RETRY_SECONDS = 8.0
_STALE_SECONDS = 10.0
_PROBE_WORD_COUNTS = (1, 2, 2, 5, 9, 9, 17, 40, 90)

_log = logging.getLogger(__name__)


class LoadedVersion:
    """A version that is ready to compute requests."""

    def __init__(self, version: Version, predictor: Predictor) -> None:
        predictor.warm_up()
        self.number = version.number
        self.source = version.source
        self.predictor = predictor
        self.can_batch = _is_batch_invariant(predictor)
        no_outputs = predictor.ensemble.create_abstentions(0)
        self._min_record_bytes = {}
        for details in (False, True):
            columns = predictor.build_columns(no_outputs, PredictOptions(details=details))
            self._min_record_bytes[details] = len(json.dumps(dict.fromkeys(columns, 0)))

    def compute_outputs(self, features: Features, retry_seconds: float) -> NDArray[Any]:
        """Return every head's vote on each row of `features`, or a detector's scores.

        Raise `RetryTimeoutError` after `retry_seconds` of isolating rows that an estimator rejects.
        """
        with limit_retry_time(retry_seconds):
            return self.predictor.ensemble.compute_outputs(self.predictor.encode_texts(features))

    def get_min_record_bytes(self, options: PredictOptions) -> int:
        """Return a lower bound on the size of one row's JSON record."""
        return self._min_record_bytes[options.details]


class AliasWatcher:
    """An alias, and the last version that it pointed at and that loaded."""

    def __init__(
        self, model: ModelHandle, alias: str, load_predictor: Callable[[int], Predictor]
    ) -> None:
        self.name = model.name
        self.alias = alias
        self.unsafe_causes: list[UnsafeCause] = []
        """Why the current version should not serve, such as "revoked"."""
        self._model = model
        self._load_predictor = load_predictor
        self._problems: list[str] = []
        self._load_failure: tuple[str, float, str] | None = None
        """The source of the version that did not load, the time and the problem."""
        self._last_event: tuple[str, State] | None = None
        """The source of the newest event in the model's log, and the state after it."""
        self.current = self._load_version(model.resolve_version(alias))
        self._alias_read_time = time.monotonic()
        self.poll()

    def poll_until(self, stop: threading.Event) -> None:
        """Poll until `stop` is set."""
        while not stop.wait(_POLL_SECONDS):
            self.poll()

    def poll(self) -> None:
        """Switch to the alias's version and check it. On an error the current one keeps serving."""
        problems = list(filter(None, [self._follow_alias(), self._check_training_rows()]))
        for problem in problems:
            if problem not in self._problems:
                _log.warning(escape_control_characters(problem))
        self._problems = problems

    def get_health(self) -> dict[str, Any]:
        """Return the version that serves, and why it may be outdated or unsafe."""
        problems = self._problems
        age = time.monotonic() - self._alias_read_time
        if not problems and age > _STALE_SECONDS:
            problems = [f"The alias {self.alias} was last read {age:.0f} seconds ago."]
        return {
            "status": "degraded" if problems else "ok",
            "model_name": self.name,
            "alias": self.alias,
            "model_version": str(self.current.number),
            "problem": " ".join(problems) or None,
        }

    def _follow_alias(self) -> str | None:
        """Load the alias's version if it is new. Return the problem if that fails."""
        try:
            version = self._model.resolve_version(self.alias)
        except Exception as error:
            self._load_failure = None
            return self._describe_failure(f"The alias {self.alias} cannot be read", error)
        self._alias_read_time = time.monotonic()
        # The number of a deleted version can be reused, so the sources are compared too.
        if (version.number, version.source) == (self.current.number, self.current.source):
            return None
        if self._load_failure:
            source, failure_time, problem = self._load_failure
            if source == version.source and time.monotonic() - failure_time < _RETRY_SECONDS:
                return problem
        try:
            self.current = self._load_version(version)
        except Exception as error:
            failure = f"Version {version.number} has the alias and did not load"
            problem = self._describe_failure(failure, error)
            self._load_failure = version.source, time.monotonic(), problem
            return problem
        return None

    def _check_training_rows(self) -> str | None:
        """Update `unsafe_causes`, and return the problem if there is one."""
        problem = None
        try:
            # A published copy has no log.
            event = None if self._model.is_published else self._model.event_log.get_latest_version()
            if event and not (self._last_event and self._last_event[0] == event.source):
                state = self._model.event_log.read_event(event).state
                state = migrate_replaced_rows(self._model.feature_store, state)
                self._last_event = event.source, state
        except Exception as error:
            problem = f"The log cannot be checked for revoked rows: {format_cause(error)}."
        if self._last_event:
            inputs = self.current.predictor.manifest.inputs
            self.unsafe_causes = self._last_event[1].find_unsafe_causes(inputs)
        if not self.unsafe_causes:
            return problem
        return (
            f"Version {self.current.number} was trained on rows that have since been "
            f"{' or '.join(self.unsafe_causes)}. Point the alias {self.alias} at a version without "
            f"them: 'tempreg status {self.name}' lists the versions."
        )

    def _load_version(self, version: Version) -> LoadedVersion:
        loaded_version = LoadedVersion(version, self._load_predictor(version.number))
        _log.info("Loaded %s version %d.", self.name, version.number)
        return loaded_version

    def _describe_failure(self, failure: str, error: Exception) -> str:
        return f"{failure}, so version {self.current.number} still serves: {format_cause(error)}."


def _is_batch_invariant(predictor: Predictor) -> bool:
    """Return True if a row's outputs do not depend on the rows that it is computed with.

    Built-in heads score each row separately, but a custom estimator may not. The last bits of some
    encoders depend on the batch shape, which a few texts reveal on a CPU. A GPU selects its kernels
    by that shape, so there the probe proves nothing.
    """
    recipe = predictor.manifest.pinned.recipe
    if isinstance(recipe.learner, CustomEstimator):
        return False
    if not recipe.text:
        return True
    if get_gpu_name(predictor.ensemble.runtime):
        return False
    texts = [
        " ".join(map(str, range(start, start + word_count)))
        for start, word_count in enumerate(_PROBE_WORD_COUNTS)
    ]
    features = predictor.read_rows(
        {name: texts if name in recipe.text else [""] * len(texts) for name in recipe.inputs}
    )
    rows = [features.take(slice(index, index + 1)) for index in range(len(features))]
    separate = Features.join(list(map(predictor.encode_texts, rows)))
    batched = predictor.encode_texts(features)
    return np.array_equal(batched.numbers, separate.numbers, equal_nan=True)
