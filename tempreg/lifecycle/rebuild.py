"""`rebuild`: retrain the heads on the sealed rows with another encoder or learner."""

from collections.abc import Mapping
from typing import Any, Unpack

from tempreg.data.dataset import Dataset, read_dataset
from tempreg.data.rows import PeriodData
from tempreg.errors import InputError
from tempreg.io.reading import Data
from tempreg.lifecycle.configuration import apply_options, pin_recipe
from tempreg.lifecycle.ingestion.pipeline import check_estimator
from tempreg.lifecycle.ingestion.storage import (
    RowHistory,
    locate_rows,
    read_trusted_rows,
    store_periods,
    store_trusted_rows,
)
from tempreg.lifecycle.results import Challenger, Update
from tempreg.lifecycle.training import deploy_challenger
from tempreg.lifecycle.update import log_result, promote_challenger
from tempreg.registry.model import ModelHandle, open_model, retry_on_conflict
from tempreg.registry.records.pinned_recipe import PinnedRecipe
from tempreg.settings.commands import document_options, validate_options
from tempreg.settings.dataset import InputOptions, ParseOptions
from tempreg.settings.gate import PromotionOptions
from tempreg.settings.keywords import RebuildKeywords
from tempreg.settings.recipe import Recipe, TrainingOptions


@document_options("rebuild")
def rebuild(
    name: str,
    data: Data | None = None,
    *,
    validation: Data | None = None,
    reference: Data | None = None,
    promote: bool = True,
    **options: Unpack[RebuildKeywords],
) -> Update:
    """Retrain every head with another encoder or learner, and promote through the gate.

    The model keeps its old recipe, and its champion, until the new deployment is promoted.

    Parameters
    ----------
    name : str
        The name of the registered model.
    data : path, list of paths or DataFrame, optional
        Files that contain the sealed rows; other rows are ignored. Required for a new encoder.
    validation : path or DataFrame, optional
        Trusted rows for the gate. If the model has them, a new encoder needs them again.
    reference : path or DataFrame, optional
        Trusted rows to weight sources by. A new encoder needs these again too.
    promote : bool, default True
        Promote the new deployment. Otherwise it is only registered as the challenger.
    **options
        See docs/options.md, or ``help()`` on this function, which lists each one.

    Examples
    --------
    >>> tempreg.rebuild("tickets", learner="logistic")
    """
    validate_options("rebuild", options)
    promotion = PromotionOptions.from_options(options)
    with open_model(name, "rebuild", options) as model:
        parse_options = ParseOptions.from_options(options).get_explicit_options()
        input_recipe = model.state.pinned.recipe.replace(**parse_options)
        dataset = None if data is None else read_dataset(data, input_recipe)
        challenger = _build_challenger(model, dataset, validation, reference, options)
        if dataset is not None:
            model.run.log_dataset(dataset)
        result = promote_challenger(model, challenger, promotion if promote else None)
        return log_result(model, result)


@retry_on_conflict
def _build_challenger(
    model: ModelHandle,
    dataset: Dataset[Recipe] | None,
    validation: Data | None,
    reference: Data | None,
    options: Mapping[str, Any],
) -> Challenger:
    state = model.state
    current = state.pinned
    input_options = InputOptions.from_options(options).get_explicit_options()
    input_recipe = current.recipe.replace(**input_options)
    validation_rows = read_trusted_rows(model, validation, input_recipe)
    reference_rows = read_trusted_rows(model, reference, input_recipe)
    revised = _revise_recipe(current, TrainingOptions.from_options(options), reference_rows)
    if validation_rows is None:
        _require_encoded_set(model, revised, state.validation, "validation")
    else:
        state = state.replace(validation=validation_rows.digest)
    if reference_rows is None:
        _require_encoded_set(model, revised, revised.reference, "reference")
    rebuilt_state = apply_options(state, options).replace(pinned=revised)

    periods = rebuilt_state.schedule.list_periods(state.last_sealed_period)
    history = RowHistory(model, state)
    rebuilt_state, rows_to_store = locate_rows(history, rebuilt_state, {}, dataset, periods)
    check_estimator(model, rebuilt_state, dataset, rows_to_store, reference_rows)
    state = state.replace(seals=rebuilt_state.seals)
    if dataset is not None:
        store_periods(model, revised, dataset, rows_to_store)
    store_trusted_rows(model, revised, reference_rows, "reference")
    for pinned in (revised, current):
        store_trusted_rows(model, pinned, validation_rows, "validation")
    if revised is current:
        return deploy_challenger(model, rebuilt_state, state.last_sealed_period)
    return deploy_challenger(model, state, state.last_sealed_period, rebuilt_state)


def _require_encoded_set(
    model: ModelHandle, pinned: PinnedRecipe, digest: str | None, set_name: str
) -> None:
    if digest and not model.feature_store.find_version(pinned, digest):
        raise InputError(
            f"The new encoder has not seen the {set_name} rows. Give --{set_name} again."
        )


def _revise_recipe(
    current: PinnedRecipe, training_options: TrainingOptions, reference: PeriodData | None
) -> PinnedRecipe:
    """Apply `training_options` and `reference`. Return `current` itself if nothing changes."""
    recipe = current.recipe
    training_options.check_learner_options(recipe.learner)
    changes = training_options.get_explicit_options()
    if changes.get("encoder", recipe.encoder) != recipe.encoder:
        changes = dict.fromkeys(["revision", "pooling", "prompt", "encoder_rules"]) | changes
    pinned_encoder = {"encoder": recipe.encoder, "revision": recipe.revision}
    if any(changes.get(name, value) != value for name, value in pinned_encoder.items()):
        changes["encoder_digest"] = None
    revised = pin_recipe(recipe.replace(**changes), reference)
    revised = revised.replace(reference=revised.reference or current.reference)
    revised.recipe.check_reference(revised.reference)
    is_unchanged = dict(revised.recipe) == dict(recipe) and revised.reference == current.reference
    return current if is_unchanged else revised
