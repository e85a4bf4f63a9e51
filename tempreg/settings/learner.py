"""Options of the learner that fits each head, and the stored form of a custom estimator."""

import pkgutil
from base64 import b64encode
from collections.abc import Mapping
from typing import Any, Literal, Self, get_args

from pydantic import BaseModel, ConfigDict, Field

from tempreg.errors import InputError
from tempreg.settings.base import Settings, format_flag

LearnerName = Literal["lda", "logistic", "adamw", "trees"]

TEXT_LEARNER: LearnerName = "lda"
TABLE_LEARNER: LearnerName = "trees"
MAX_TREE_COLUMNS = 128

_LEARNERS_BY_OPTION: Mapping[str, tuple[LearnerName, ...]] = {
    "standardize": ("lda", "logistic", "adamw"),
    "balance": get_args(LearnerName),
    "shrinkage": ("lda",),
    "prior_weight": ("lda",),
    "regularization": ("logistic",),
}


class CustomEstimator(BaseModel):
    """An unfitted classifier or pipeline.

    It is serialized, so that a later update never imports a factory that the registry names.
    """

    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True)

    name: str
    """The name of its class or of its factory."""
    fingerprint: str
    """A hash that is equal for estimators with equal parameters."""
    skops: str
    """The estimator in the format of skops, as base64."""
    versions: dict[str, str]
    """The installed version of each library that defines one of its types."""

    @classmethod
    def from_option(cls, learner: Any) -> Self:
        """Serialize `learner`: an estimator, or the ``package.module:factory`` that returns one."""
        from joblib import hash as compute_fingerprint
        from sklearn.base import clone

        from tempreg.skops_files import dump, get_library_versions

        estimator = _call_factory(learner) if isinstance(learner, str) else learner
        # `dir` also lists a method that is available only after fitting, as in StackingClassifier.
        if not all(
            name in dir(type(estimator)) or hasattr(estimator, name)
            for name in ("fit", "predict", "get_params")
        ):
            raise InputError(
                f"--learner needs a scikit-learn classifier, and got a {type(estimator).__name__}."
            )
        try:
            estimator = clone(estimator)
            content = dump(estimator)
            fingerprint = compute_fingerprint(estimator)
        except InputError:
            raise
        except Exception as error:
            raise InputError(
                f"This estimator cannot be stored ({error}). Build it from classes and functions "
                "that a module defines, with no lambdas."
            ) from error
        return cls(
            name=learner if isinstance(learner, str) else type(estimator).__name__,
            fingerprint=fingerprint,
            skops=b64encode(content).decode(),
            versions=get_library_versions(content),
        )

    def __eq__(self, other: object) -> bool:
        return isinstance(other, CustomEstimator) and self.fingerprint == other.fingerprint

    def __hash__(self) -> int:
        return hash(self.fingerprint)

    def __str__(self) -> str:
        return self.name

    __repr__ = __str__


def _call_factory(factory: str) -> Any:
    try:
        return pkgutil.resolve_name(factory)()
    except Exception as error:
        raise InputError(
            f"--learner {factory} failed: {type(error).__name__}: {error}. Name a function that "
            "takes no arguments and returns a classifier, in a module that is on PYTHONPATH."
        ) from error


class LearnerOptions(Settings):
    """The learner and its options."""

    learner: LearnerName | CustomEstimator | None = Field(
        None,
        description=f"How each head is fitted: {', '.join(get_args(LearnerName))}, or your own "
        "scikit-learn classifier, as package.module:factory or in Python as the estimator itself. "
        f"By default {TABLE_LEARNER} for tables of up to {MAX_TREE_COLUMNS} columns, and "
        f"{TEXT_LEARNER} for wider ones, text and embeddings, or if you set one of its options.",
    )
    min_rows: int = Field(
        5, ge=2, description="A head with fewer training rows than this does not vote."
    )
    standardize: bool | None = Field(
        None,
        description="Scale each dimension of an embedding by its own deviation, as other numbers "
        "always are. By default, only adamw does.",
    )
    balance: bool | None = Field(
        None, description="Give every label the same total weight. By default, only adamw does."
    )
    shrinkage: float | None = Field(
        None,
        gt=0,
        le=1,
        description="lda: how far correlations are discounted. By default, more with fewer rows.",
    )
    prior_weight: float | None = Field(
        None, ge=0, le=100, description="lda: how strongly common labels are favoured."
    )
    regularization: float | None = Field(
        None, gt=0, description="logistic: strength of the penalty on large weights."
    )

    @classmethod
    def from_options(cls, options: Mapping[str, Any]) -> Self:
        """Build this group. A factory is imported only here, and never from a stored recipe."""
        learner = options.get("learner")
        is_named = isinstance(learner, str) and ":" not in learner
        if is_named and learner not in get_args(LearnerName):
            raise InputError(
                f"--learner {learner}: give one of {', '.join(get_args(LearnerName))}, or "
                "package.module:factory."
            )
        if not (is_named or isinstance(learner, CustomEstimator | None)):
            options = {**options, "learner": CustomEstimator.from_option(learner)}
        return super().from_options(options)

    def find_unused_options(self, *learners: object) -> list[str]:
        """Return the names of the learner options that are set, and that no learner reads."""
        return [
            name
            for name, readers in _LEARNERS_BY_OPTION.items()
            if getattr(self, name) is not None
            and not any(learner in readers for learner in learners)
        ]

    def check_learner_options(self, *default_learners: object) -> None:
        """Raise if an explicit option belongs to another learner.

        Never call it on a stored recipe, which keeps the options of its former learners.
        Without `learner`, the options are checked against `default_learners`: a model's stored
        learner or a backtest's grid. Without those, a linear option selects `TEXT_LEARNER`.
        """
        explicit_learners = (self.learner,) if self.learner else default_learners
        for name in self.find_unused_options(*(explicit_learners or (TEXT_LEARNER,))):
            readers = " or ".join(_LEARNERS_BY_OPTION[name])
            actual = ",".join(map(str, explicit_learners)) or f"{TEXT_LEARNER} or {TABLE_LEARNER}"
            raise InputError(
                f"{format_flag(name)} is an option of --learner {readers}, and the learner is "
                f"{actual}. Leave out {format_flag(name)}, or change the learner."
            )
