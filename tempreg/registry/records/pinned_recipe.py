"""A model's stored recipe, and the keys that identify its heads and encoded rows."""

from collections.abc import Sequence
from typing import Annotated, Any, Self

from pydantic import Field, field_validator

from tempreg.data.period import Period
from tempreg.registry.records import migrations
from tempreg.registry.records.base import Record, compute_digest
from tempreg.settings.encoder import EncoderOptions
from tempreg.settings.recipe import Recipe


class PinnedRecipe(Record):
    """A recipe in which every option is resolved.

    Its keys are computed once and stored, so that a new option changes no existing head's key.
    """

    recipe: Recipe
    key: str
    encoder_key: str
    reference: str | None = None
    """The digest of the reference rows."""

    @field_validator("recipe", mode="before")
    @classmethod
    def _migrate_recipe(cls, stored: Any) -> Any:
        return migrations.add_recipe_defaults(stored) if isinstance(stored, dict) else stored

    @classmethod
    def from_recipe(cls, recipe: Recipe, reference: str | None) -> Self:
        """Compute the keys of `recipe`, whose schema is inferred and whose encoder is pinned."""
        values = recipe.with_default_learner().model_dump(mode="json")
        encoder_options = EncoderOptions.model_fields.keys() - {"encoder_digest"}
        encoding = migrations.omit_encoder_defaults(
            {name: values[name] for name in encoder_options}
        )
        return cls(
            # With every value set, a later change of defaults changes no stored model.
            recipe=Recipe.model_validate(values),
            key=compute_digest(values),
            encoder_key=compute_digest(encoding if recipe.text else None),
            reference=reference,
        )

    def parse_period(self, text: object) -> Period:
        """Parse `text` as a period of the recipe's unit."""
        return Period.parse(text, self.recipe.period)

    def compute_head_key(self, last_period: Period, digests: Sequence[str]) -> str:
        """Return the key of the head whose window ends at `last_period` and has `digests`."""
        return compute_digest(self.key, self.reference, str(last_period), list(digests))


StoredRecipe = Annotated[PinnedRecipe, Field(validation_alias=migrations.PINNED_RECIPE_KEYS)]
