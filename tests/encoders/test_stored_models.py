"""A model goes on encoding as it was trained to."""

import tempreg
from tempreg.settings.encoder import LEGACY_ENCODER_RULES, NEWEST_ENCODER_RULES
from tests.formats.test_formats import restore_registry


def test_format_1_is_rebuilt_from_its_stored_features_until_it_is_moved_on(registry):
    def rules(**options):
        tempreg.rebuild("text", precision="full", promote=False, **options)
        return tempreg.load("text", "challenger").manifest.pinned.recipe.encoder_rules

    restore_registry(1)
    assert rules(learner="logistic") == LEGACY_ENCODER_RULES
    assert rules(data="text.csv", encoder_rules=NEWEST_ENCODER_RULES) == NEWEST_ENCODER_RULES
