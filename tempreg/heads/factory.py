"""Selects the learner that a recipe names, and the type of head that it fits.

Each is imported when it is needed, so that serving linear heads loads no library of trees.
"""

from tempreg.heads.base import Head, Learner
from tempreg.heads.linear.head import LinearHead
from tempreg.heads.trees.head import TreeHead
from tempreg.settings.learner import CustomEstimator
from tempreg.settings.recipe import Recipe
from tempreg.settings.runtime import RuntimeOptions


def create_learner(recipe: Recipe, runtime: RuntimeOptions) -> Learner:
    """Return the learner that a recipe names."""
    recipe = recipe.with_default_learner()
    if isinstance(recipe.learner, CustomEstimator):
        from tempreg.heads.custom.estimator import EstimatorLearner

        return EstimatorLearner.from_stored(recipe.learner, recipe, runtime)
    if recipe.learner == "trees":
        from tempreg.heads.trees.learner import TreeLearner

        return TreeLearner(recipe)

    from tempreg.heads.linear.learner import LinearLearner

    return LinearLearner(recipe)


def get_head_type(recipe: Recipe) -> type[Head]:
    """Return the class that rebuilds a recipe's stored heads."""
    if isinstance(recipe.learner, CustomEstimator):
        from tempreg.heads.custom.estimator import EstimatorHead

        return EstimatorHead
    return TreeHead if recipe.learner == "trees" else LinearHead
