"""`relabel`: rename, merge and retire labels. Votes are mapped, so no head is retrained."""

from collections.abc import Mapping
from typing import Any, Unpack

from tempreg.errors import InputError, format_suggestions
from tempreg.io.normalization import normalize_label
from tempreg.lifecycle.results import Update
from tempreg.lifecycle.update import log_result, redeploy
from tempreg.registry.model import ModelHandle, open_model, retry_on_conflict
from tempreg.registry.records.deployment import Manifest
from tempreg.registry.records.state import CHALLENGER, State
from tempreg.settings.base import ensure_list
from tempreg.settings.commands import document_options, validate_options
from tempreg.settings.gate import PromotionOptions
from tempreg.settings.keywords import RelabelKeywords

_MAX_SUMMARY_LENGTH = 4000


@document_options("relabel")
def relabel(
    name: str,
    renames: Any = (),
    *,
    retire: Any = (),
    promote: bool = True,
    **options: Unpack[RelabelKeywords],
) -> Update:
    """Rename, merge or retire labels without retraining, then deploy and promote.

    Parameters
    ----------
    name : str
        The name of the registered model.
    renames : dict or list of str, optional
        OLD=NEW counts votes for OLD as votes for NEW. Renaming a label to itself undoes an earlier
        change. In Python, also a mapping from old labels to new ones.
    retire : str or list of str, optional
        Labels to stop predicting. Votes for them count as abstentions.
    promote : bool, default True
        Promote the new deployment. Otherwise it is only registered as the challenger.
    **options
        See docs/options.md, or ``help()`` on this function, which lists each one.

    Examples
    --------
    >>> tempreg.relabel("tickets", {"billing": "payments"})
    """
    validate_options("relabel", options)
    promotion = PromotionOptions.from_options(options)
    requested_renames = _parse_renames(renames, retire)
    with open_model(name, "relabel", options) as model:
        changes = [
            f"{old} {'is retired' if new is None else f'counts as {new}'}."
            for old, new in requested_renames.items()
        ]
        _record_renames(model, requested_renames, " ".join(changes), promotion.reason)
        return log_result(model, redeploy(model, promotion if promote else None, changes=changes))


def _parse_renames(renames: Any, retire: Any) -> dict[str, str | None]:
    pairs: list[tuple[Any, Any]] = [(label, None) for label in ensure_list(retire)]
    if isinstance(renames, Mapping):
        pairs += renames.items()
    else:
        pairs += [str(text).partition("=")[::2] for text in ensure_list(renames)]
    mapping = {
        normalize_label(str(old)): None if new is None else str(new).strip() for old, new in pairs
    }
    if not mapping or "" in mapping or "" in mapping.values():
        raise InputError("Write each change as OLD=NEW, or pass --retire LABEL.")
    if len(mapping) < len(pairs):
        raise InputError("A label is given twice. Pass one change for each label.")
    for old, new in mapping.items():
        # A chain is not idempotent: each rerun of the command would advance it by one step.
        if new and normalize_label(new) != old and normalize_label(new) in mapping:
            raise InputError(f"{new} is both a new name and an old one. Pass only final names.")
    return mapping


@retry_on_conflict
def _record_renames(
    model: ModelHandle, renames: Mapping[str, str | None], summary: str, reason: str | None
) -> None:
    """Validate `renames`, compose them with the stored ones, and append the event."""
    state = model.state
    recipe = state.pinned.recipe
    if recipe.positive is not None:
        raise InputError(
            f"{model.name} is a detector, whose heads know only one label against the rest. "
            "To detect another, train a new model."
        )
    manifest = _read_newest_manifest(model, state)
    existing_labels = _list_existing_labels(state, manifest)
    for old, new in renames.items():
        if old not in existing_labels:
            hint = format_suggestions(old, existing_labels)
            raise InputError(f"{model.name} has no label {old!r}.{hint}")
        if new and manifest.integer_labels and not _is_integer(new):
            raise InputError(f"The labels of {model.name} are whole numbers, and {new!r} is not.")
    composed_renames = {
        old: new and renames.get(normalize_label(new), new) for old, new in state.renamed.items()
    } | dict(renames)
    declared_labels = {normalize_label(label): label for label in recipe.labels}
    if declared_labels:
        # Rows with a new name must not be rejected as undeclared.
        declared_labels |= {
            normalize_label(label): label
            for label in renames.values()
            if label and normalize_label(label) not in declared_labels
        }
        recipe = recipe.replace(labels=declared_labels.values())
        state = state.replace(pinned=state.pinned.replace(recipe=recipe))
    new_labels = (composed_renames.get(old, old) for old in declared_labels or existing_labels)
    if len({normalize_label(label) for label in new_labels if label}) < 2:
        raise InputError("That would leave fewer than two labels, and nothing to predict.")
    state = state.replace(renamed=composed_renames)
    model.append_event("relabel", summary[:_MAX_SUMMARY_LENGTH], state, reason=reason)


def _is_integer(label: str) -> bool:
    return label.lstrip("-").isdecimal() and str(int(label)) == label


def _read_newest_manifest(model: ModelHandle, state: State) -> Manifest:
    store = model.deployments.version_store
    version = store.get_version(state.aliases.get(CHALLENGER, 0)) or store.get_latest_version()
    return model.deployments.read_manifest(version or model.resolve_version(CHALLENGER))


def _list_existing_labels(state: State, manifest: Manifest) -> set[str]:
    names = [*state.pinned.recipe.labels, *state.renamed, *filter(None, state.renamed.values())]
    head_labels = {label for slot in manifest.slots for label in slot.labels}
    return head_labels.union(map(normalize_label, names))
