"""A model's own settings give sentence-transformers' vectors, or are refused."""

import json
import pickle

import numpy as np
import pytest
import torch
import transformers
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer.modules import Dense, Normalize

from tempreg.encoders import Encoder, pin
from tempreg.errors import InputError
from tempreg.registry.records.base import compute_digest
from tempreg.registry.records.pinned_recipe import PinnedRecipe
from tempreg.settings.encoder import EncoderOptions
from tempreg.settings.recipe import Recipe
from tempreg.settings.runtime import RuntimeOptions
from tests.encoders.models import WORDS, create_encoder, embed_texts, generate_texts, save_model

TEXTS = ["A b C", "é a", "a東b", "", "a </s> b", *generate_texts([7, 200, 2000])]
TOKENIZER = "tokenizer_config.json"
SENTENCE = "sentence_bert_config.json"
OVERALL = "config_sentence_transformers.json"
POOLING = "1_Pooling/config.json"
PROMPT = {"prompts": {"query": "q r "}, "default_prompt_name": "query"}


def save_sentence_model(directory, model_type="bert", width=32, residual=False):
    save_model(directory, model_type)
    special = {"cls_token": "<s>", "pad_token": "<pad>", "sep_token": "</s>", "unk_token": "<unk>"}
    transformers.BertTokenizer(
        {word: index for index, word in enumerate(WORDS)},
        do_lower_case=False,
        mask_token="<unk>",
        model_max_length=40,
        **special,
    ).save_pretrained(directory)
    model = SentenceTransformer(str(directory), device="cpu")
    with torch.random.fork_rng():
        torch.manual_seed(0)
        model.append(Dense(32, width, use_residual=residual)).append(Normalize())
    model.save(str(directory), create_model_card=False)


def update_config(directory, files):
    for name, changes in files.items():
        path = directory / name
        path.write_text(
            json.dumps((json.loads(path.read_text()) if path.exists() else {}) | changes)
        )


def embed_with_peer(directory, **options):
    return SentenceTransformer(str(directory), device="cpu").encode(TEXTS, **options)


def embed_with_tempreg(directory, **options):
    return embed_texts(create_encoder(directory, precision="full", **options), TEXTS)


@pytest.mark.parametrize(
    "files",
    [
        {"2_Dense/config.json": {"use_residual": True}},
        {TOKENIZER: {"do_lower_case": True}},
        {TOKENIZER: {"strip_accents": True}},
        {TOKENIZER: {"tokenize_chinese_chars": False}},
        {TOKENIZER: {"split_special_tokens": True}},
        {TOKENIZER: {"truncation_side": "left"}},
        {POOLING: {"include_prompt": False}},
        {OVERALL: {"truncate_dim": 8}},
    ],
    ids=str,
)
def test_a_setting_is_followed_and_the_first_rules_ignore_it(tmp_path, files):
    save_sentence_model(tmp_path)
    update_config(tmp_path, {OVERALL: PROMPT})
    without = embed_with_tempreg(tmp_path)
    update_config(tmp_path, files)
    vectors = embed_with_tempreg(tmp_path)
    np.testing.assert_allclose(vectors, embed_with_peer(tmp_path), atol=2e-5)
    assert not np.array_equal(vectors, without)
    np.testing.assert_array_equal(embed_with_tempreg(tmp_path, encoder_rules=1), without)


@pytest.mark.parametrize("pooling", ["mean", "cls", "max", "lasttoken"])
def test_the_settings_combine_in_other_architectures(tmp_path, pooling):
    save_sentence_model(tmp_path, "distilbert", width=12, residual=True)
    files = {
        TOKENIZER: {"do_lower_case": True, "truncation_side": "left"},
        POOLING: {"include_prompt": False, "pooling_mode": pooling},
        OVERALL: PROMPT | {"truncate_dim": 8},
    }
    update_config(tmp_path, files)
    for prompt in ("x y z ", ""):
        expected = embed_with_peer(tmp_path, prompt=prompt)
        np.testing.assert_allclose(embed_with_tempreg(tmp_path, prompt=prompt), expected, atol=2e-5)


def test_an_older_name_for_the_settings_file_is_read(bert):
    expected = embed_texts(create_encoder(bert), ["a b"])
    update_config(bert, {"sentence_roberta_config.json": {"max_seq_length": 4}})
    np.testing.assert_array_equal(embed_texts(create_encoder(bert), ["a b c d"]), expected)


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        (SENTENCE, {"transformer_task": "fill-mask"}, "transformer_task"),
        (SENTENCE, {"modality_config": {"message": {}}}, "modality_config"),
        (SENTENCE, {"processing_kwargs": {"text": {"max_length": 4}}}, "processing_kwargs"),
        (SENTENCE, {"tokenizer_args": {"do_lower_case": True}}, "tokenizer_args"),
        ("adapter_config.json", {}, "adapter"),
        ("modules.json", [{"type": "custom.Pooling", "path": "1"}], "custom.Pooling"),
        ("1/config.json", {"module_input_name": "token_embeddings"}, "module_input_name"),
    ],
)
def test_other_settings_are_refused_unless_a_model_was_trained_so(bert, file, content, message):
    (bert / "1").mkdir()
    modules = [{"type": "sentence_transformers.models.Normalize", "path": "1"}]
    (bert / "modules.json").write_text(json.dumps(modules))
    (bert / file).write_text(json.dumps(content))
    with pytest.raises(InputError, match=message):
        pin(EncoderOptions(encoder=str(bert)))
    assert embed_with_tempreg(bert, encoder_rules=1).any()


def test_a_prompt_that_leaves_no_room_is_refused(bert):
    with pytest.raises(InputError, match="shorter --prompt"):
        embed_with_tempreg(bert, prompt="a " * 200)


def test_a_new_model_gets_the_newest_rules_whatever_else_is_given(bert):
    pinned = pin(EncoderOptions(encoder=str(bert)))
    assert (pinned.prompt, pinned.encoder_rules) == ("", 2)
    assert (
        pin(EncoderOptions(encoder=str(bert), revision=pinned.revision, pooling="mean")) == pinned
    )


def test_format_1_keeps_its_rules_and_the_key_of_its_features():
    encoding = {"encoder": "some/model", "revision": "0" * 40, "pooling": "mean"}
    stored = {
        "recipe": encoding | {"text": ["a"]},
        "key": "",
        "encoder_key": compute_digest(encoding),
    }
    old = PinnedRecipe.model_validate(stored)
    assert PinnedRecipe.model_validate(old.model_dump(mode="json")) == old

    def revised(**changes):
        return PinnedRecipe.from_recipe(pin(old.recipe.replace(**changes)), None)

    same = revised(learner="logistic")
    assert (same.recipe.encoder_rules, same.encoder_key) == (1, old.encoder_key)
    others = [revised(prompt="query: "), revised(prompt=""), revised(encoder_rules=2)]
    assert len({pinned.encoder_key for pinned in (old, *others)}) == 4


def test_pickling_pins_the_encoder_only_if_there_is_text(bert):
    pickle.dumps(Encoder(Recipe(features="x", encoder="/absent"), RuntimeOptions()))
    pickled = pickle.dumps(Encoder(Recipe(text="x", encoder=str(bert)), RuntimeOptions()))
    assert pin(EncoderOptions(encoder=str(bert))).revision.encode() in pickled
