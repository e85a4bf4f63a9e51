"""The multi-source experiment: five ways to learn from sources of which some are corrupted."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from scipy.special import softmax

from corruptions import Corruption, assign_sources
from experiment_options import REFERENCE_ROWS
from tempreg.data.dataset import read_dataset
from tempreg.data.features import Features
from tempreg.data.rows import PeriodData
from tempreg.encoders import Encoder, pin
from tempreg.encoders.cache import FeatureCache
from tempreg.ensemble.fitting import FitResult, fit_head
from tempreg.io.reading import Data
from tempreg.settings.recipe import Recipe
from tempreg.settings.runtime import RuntimeOptions


def read_pool(data: Data, options: Mapping[str, Any]) -> tuple[PeriodData, Recipe]:
    """Return all the rows of a clean, dated table, encoded, and the recipe as inferred."""
    dataset = read_dataset(data, Recipe.from_options(options))
    recipe = pin(dataset.schema) if dataset.schema.text else dataset.schema
    cache = FeatureCache(Encoder(recipe, RuntimeOptions.from_options(options)))
    return PeriodData.join(list(cache.encode_all(map(dataset.__getitem__, dataset.counts)))), recipe


@dataclass(frozen=True, eq=False)
class Draw:
    """Disjoint random draws from one pool of clean rows."""

    clean: PeriodData
    corrupted: PeriodData
    reference: PeriodData
    test: PeriodData

    @classmethod
    def draw(
        cls,
        pool: PeriodData,
        corruption: Corruption,
        sources: int,
        bad: int,
        rows: int,
        seed: int,
        test_rows: int,
    ) -> Self:
        """Draw `sources` sources of `rows` rows each, and corrupt `bad` of them."""
        rng = np.random.default_rng(seed)
        ends = np.cumsum([test_rows, REFERENCE_ROWS, (sources - bad) * rows, bad * rows])
        *picks, _ = np.split(rng.permutation(len(pool)), ends)
        test, reference, clean, victims = map(pool.take, picks)
        victims = replace(victims, labels=replace(pool.labels, codes=pool.labels.codes[picks[-1]]))
        if bad:
            victims = corruption(assign_sources(victims, "bad", rows), rng)
        return cls(assign_sources(clean, "clean", rows), victims.take(slice(None)), reference, test)

    @property
    def window(self) -> list[PeriodData]:
        """All the sources' rows."""
        return [self.clean, self.corrupted]

    def error(self, fit: FitResult) -> float:
        """Return a head's error on the test rows. One that abstains gets every row wrong."""
        if fit.head is None:
            return 1.0
        return self.error_of(fit.head.vote(self.test.features), fit.head.labels)

    def error_of(self, guesses: NDArray[np.integer[Any]], labels: Sequence[str]) -> float:
        """Return the error of guesses that index `labels`."""
        return float(np.mean(guesses != self.test.labels.remap_codes(labels)))


def evaluate_merged(trial: Draw, recipe: Recipe, runtime: RuntimeOptions) -> float:
    """Train on everything."""
    return trial.error(fit_head(trial.window, recipe.replace(source=None), runtime))


def evaluate_filtered(trial: Draw, recipe: Recipe, runtime: RuntimeOptions) -> float:
    """Train on the trusted sources."""
    return trial.error(fit_head(trial.window, recipe.replace(source="source"), runtime))


def evaluate_weighted(trial: Draw, recipe: Recipe, runtime: RuntimeOptions) -> float:
    """Weight the sources by the reference set."""
    screened = recipe.replace(source="source")
    return trial.error(fit_head(trial.window, screened, runtime, trial.reference))


def evaluate_median(trial: Draw, recipe: Recipe, runtime: RuntimeOptions) -> float:
    """Train on each source alone, and take the median of their probabilities for each label."""
    alone = recipe.replace(source=None)
    heads = [
        head
        for part in trial.window
        for source in range(len(part.sources.names))
        if (head := fit_head([part.take(part.sources.codes == source)], alone, runtime).head)
    ]
    labels = sorted({label for head in heads for label in head.labels})
    if not heads:
        return 1.0

    def vote(features: Features) -> NDArray[np.intp]:
        beliefs = np.zeros((len(features), len(labels), len(heads)), np.float32)
        for index, head in enumerate(heads):
            beliefs[:, np.searchsorted(labels, head.labels), index] = softmax(
                head.compute_scores(features), 1
            )
        return np.asarray(np.median(beliefs, axis=2).argmax(axis=1))

    blocks = np.array_split(np.arange(len(trial.test)), 1 + len(heads) // 50)
    guesses = np.concatenate([vote(trial.test.features.take(rows)) for rows in blocks])
    return trial.error_of(guesses, labels)


def evaluate_oracle(trial: Draw, recipe: Recipe, runtime: RuntimeOptions) -> float:
    """Train on the clean sources, knowing which they are."""
    return trial.error(fit_head([trial.clean], recipe.replace(source=None), runtime))


METHODS: dict[str, Callable[[Draw, Recipe, RuntimeOptions], float]] = {
    "merge": evaluate_merged,
    "filtered": evaluate_filtered,
    "weighted": evaluate_weighted,
    "median": evaluate_median,
    "oracle": evaluate_oracle,
}
