"""How the records of formats 1 and 2 are interpreted, where they differ from the current format."""

import json
import re
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from pydantic import AliasChoices

from tempreg.ensemble.ensemble import Ensemble
from tempreg.ensemble.label_votes import LabelVote, count_spellings, is_integer_label
from tempreg.settings.dataset import LEGACY_READING_RULES
from tempreg.settings.encoder import LEGACY_ENCODER_RULES
from tempreg.settings.recipe import Recipe

# Recipes and states

PINNED_RECIPE_KEYS = AliasChoices("pinned", "blueprint")
CHAMPION_TERMS_KEYS = AliasChoices("terms", "reigns")
"""Format 1 used the second key of each."""

_FORMAT_1_ENCODER_DEFAULTS = {"prompt": None, "encoder_rules": LEGACY_ENCODER_RULES}
_FORMAT_2_DEFAULTS = {
    "encoder_digest": "",
    "reading_rules": LEGACY_READING_RULES,
    "boolean_features": (),
    "datetime_features": (),
    "duration_features": (),
}


def add_recipe_defaults(stored_options: dict[str, Any]) -> dict[str, Any]:
    """Add the options that formats 1 and 2 lack, with the values that reproduce their behaviour."""
    return _FORMAT_1_ENCODER_DEFAULTS | _FORMAT_2_DEFAULTS | stored_options


def omit_encoder_defaults(encoder_options: Mapping[str, Any]) -> dict[str, Any]:
    """Omit the values that format 1 implies, so that its encoder keys stay the same."""
    return dict(encoder_options.items() - _FORMAT_1_ENCODER_DEFAULTS.items())


# Labels


def infer_integer_labels(recipe: Recipe) -> bool:
    """Return whether a deployment whose manifest has no ``label_type`` predicts integers."""
    names = filter(None, (recipe.negative, recipe.positive))
    return bool(recipe.integer_labels) and all(map(is_integer_label, names))


def freeze_spellings(ensemble: Ensemble) -> Ensemble:
    """Declare the spellings of formats 1 and 2: the stored one, else that of most heads."""
    if ensemble.declared_labels:
        return ensemble
    columns = [filter(None, map(ensemble.resolve_label, head.spellings)) for head in ensemble.heads]
    spellings = {
        label: result.winner if isinstance(result, LabelVote) else result
        for label, result in count_spellings(columns, np.arange(len(columns))).items()
    }
    return replace(ensemble, declared_spellings={**spellings, **ensemble.declared_spellings})


def select_stored_spellings(
    spellings: Mapping[str, str], recipe: Recipe, rename_targets: Collection[str]
) -> dict[str, str]:
    """Return those of a format 2 state's `spellings` that its heads cannot vote on.

    Format 2 merged labels under the stored spelling, and its source groups' heads have none.
    """
    return {
        label: spelling
        for label, spelling in spellings.items()
        if label in rename_targets or recipe.source_groups
    }


def add_normalized_spellings(spellings: Mapping[str, str], labels: Iterable[str]) -> dict[str, str]:
    """Declare the normalised spelling of each of `labels` that is not in `spellings`.

    Format 2 stored one spelling for all source groups of a period, so its heads cannot vote on it.
    """
    return {**{label: label for label in labels}, **spellings}


# Events

GATE_EVENT_TYPES = ("promote", "refuse")
EVENT_TYPES_WITH_REASON = ("amend", "forget", "relabel", "release", *GATE_EVENT_TYPES)
"""The events that may have a reason outside their summary, if they have no ``has_reason`` tag."""


def infer_pending_aliases(
    previous_aliases: Mapping[str, int], aliases: Mapping[str, int]
) -> dict[str, int | None]:
    """Return the aliases that a format 1 event changed, with their versions before."""
    return {
        alias: previous_aliases.get(alias)
        for alias, number in aliases.items()
        if previous_aliases.get(alias) != number
    }


# Source names, which the current format does not write to tags or run artifacts

SOURCE_NAME_TAGS = {"trusted_sources", "dropped_sources"}
"""On the versions of heads."""
_DROPPED_SOURCES_LINE = re.compile(r"^  Untrusted sources left out: .*\n?", re.MULTILINE)


def _redact_receipt(text: str) -> str:
    receipt = json.loads(text)
    deployment = (receipt.get("update") or {}).get("deployment") or {}
    if not deployment.get("dropped_sources"):
        return text
    deployment["dropped_sources"] = {}
    return json.dumps(receipt, indent=2)


RUN_ARTIFACT_REDACTORS: Mapping[str, Callable[[str], str]] = {
    "summary.txt": partial(_DROPPED_SOURCES_LINE.sub, ""),
    "receipt.json": _redact_receipt,
}
"""For each file name, the function that removes the source names from its text."""
