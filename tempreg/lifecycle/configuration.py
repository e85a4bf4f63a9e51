"""Merging a command's options with the model's stored settings."""

from collections.abc import Mapping
from typing import Any

from tempreg.data.rows import PeriodData
from tempreg.encoders import pin
from tempreg.errors import InputError
from tempreg.io.normalization import normalize_label
from tempreg.registry.records.pinned_recipe import PinnedRecipe
from tempreg.registry.records.state import State
from tempreg.settings.base import Settings, format_flag
from tempreg.settings.dataset import TYPE_OPTIONS, DatasetSchema
from tempreg.settings.encoder import EncoderOptions
from tempreg.settings.gate import GateOptions
from tempreg.settings.recipe import LateRowOptions, PackagingOptions, Recipe, VotingOptions

_MUTABLE_SETTINGS: dict[str, type[Settings]] = {
    "voting": VotingOptions,
    "intake": LateRowOptions,
    "packaging": PackagingOptions,
    "gate": GateOptions,
}
_NORMALIZED_OPTIONS = (
    "text",
    "features",
    "features_except",
    "embedding_column",
    "source_groups",
    "label",
    "time",
    "source",
    "id",
    *TYPE_OPTIONS,
    "positive",
    "negative",
)


def create_initial_state(
    recipe: Recipe, reference: PeriodData | None, options: Mapping[str, Any]
) -> State:
    """Return the state of a new model. `recipe` includes the inferred schema."""
    recipe.check_reference(reference)
    groups: dict[str, Any] = {
        name: group.from_options(options) for name, group in _MUTABLE_SETTINGS.items()
    }
    return _validate_state(State(pinned=pin_recipe(recipe, reference), **groups))


def pin_recipe(recipe: Recipe, reference: PeriodData | None) -> PinnedRecipe:
    """Pin the encoder revision and the `reference` digest of `recipe`, and compute its keys."""
    return PinnedRecipe.from_recipe(
        pin(recipe) if recipe.text else recipe, reference.digest if reference else None
    )


def apply_options(state: State, options: Mapping[str, Any]) -> State:
    """Return `state` with the `options` that may differ between runs."""
    groups = {
        name: getattr(state, name).replace(**group.from_options(options).get_explicit_options())
        for name, group in _MUTABLE_SETTINGS.items()
    }
    return _validate_state(state.replace(**groups))


def _validate_state(state: State) -> State:
    recipe = state.pinned.recipe
    recipe.check_compatibility(state.voting)
    if state.gate.needs_detector and recipe.positive is None:
        raise InputError(
            "One of the gate's options is for a detector, or lacks its label as in spam=0.9. "
            "To train a detector, name the rare label with --positive."
        )
    if state.gate.needs_source_groups and not recipe.source_groups:
        raise InputError("The gate asks for a certificate against sources. Add --source-groups.")
    return state


def reconcile_recipe(state: State, options: Recipe) -> State:
    """Check `options` against the stored recipe, and apply those that change no head."""
    stored = state.pinned.recipe
    requested = options.get_explicit_options()
    encoding = {name: requested[name] for name in requested.keys() & EncoderOptions.model_fields}
    if stored.text and any(value != getattr(stored, name) for name, value in encoding.items()):
        # A relative directory or a branch may be another name for the same model.
        revision = None if "encoder" in encoding else stored.revision
        defaults = {"encoder": stored.encoder, "revision": revision}
        pinned = pin(EncoderOptions.from_options(defaults | encoding))
        requested |= {name: getattr(pinned, name) for name in encoding}
    # A decimal mark cannot make a number read as another, and ISO times are always accepted.
    mutable = ["encoding", "query", "decimal", "quote_escape", "records"]
    mutable += ["repeats", "skip_multi_label"]
    mutable += [name for name in ("negative", "integer_labels") if getattr(stored, name) is None]
    mutable += ["time_format"] if stored.time_format == "iso" else []
    mutable += ["encoder_digest"] if stored.text and not stored.encoder_digest else []
    changes = {name: requested.pop(name) for name in mutable if name in requested}
    if stored.labels and _has_labels_in_order(requested.get("labels", ()), stored.labels):
        changes["labels"] = requested.pop("labels")
    elif state.renamed and _has_labels_in_order(stored.labels, requested.get("labels", ())):
        del requested["labels"]  # A scheduler's list, from before `relabel` added a name.
    for name, value in requested.items():
        stored_value = getattr(stored, name)
        if _normalize_option(name, value) != _normalize_option(name, stored_value):
            raise InputError(
                f"{format_flag(name)} {_format_option(value)} contradicts the stored recipe, "
                f"which has {_format_option(stored_value)}. {_get_remedy(name)}"
            )
    return state.replace(pinned=state.pinned.replace(recipe=stored.replace(**changes)))


def _has_labels_in_order(longer: tuple[str, ...], shorter: tuple[str, ...]) -> bool:
    """Return True if `shorter` is a non-empty subsequence of `longer`, after normalisation."""
    remaining = map(normalize_label, longer)
    return bool(shorter) and all(normalize_label(label) in remaining for label in shorter)


def _normalize_option(name: str, value: Any) -> Any:
    if name not in _NORMALIZED_OPTIONS or not isinstance(value, str | tuple):
        return value
    return [normalize_label(column) for column in ([value] if isinstance(value, str) else value)]


def _format_option(value: Any) -> str:
    text = ",".join(map(str, value)) if isinstance(value, tuple) else value
    return "none" if text in (None, "") else str(text)


def _get_remedy(name: str) -> str:
    if name == "labels":
        return "A declared list may only grow. To rename or retire a label, use 'tempreg relabel'."
    if name in DatasetSchema.model_fields:
        return "Leave it out, or train under a new model name."
    return "Leave it out, or change it with 'tempreg rebuild'."
