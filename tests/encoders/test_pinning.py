import json
import re
import shutil
from functools import partial

import numpy as np
import pandas as pd
import pytest
from safetensors.numpy import load_file, save_file

from tempreg.data.dataset import read_dataset
from tempreg.encoders import Encoder, pin
from tempreg.errors import InputError, IntegrityError
from tempreg.settings.encoder import EncoderOptions
from tempreg.settings.recipe import Recipe
from tempreg.settings.runtime import RuntimeOptions
from tests.encoders.models import create_encoder, embed_texts, save_model, write_module_configs


def test_a_hub_model_is_pinned_to_its_commit(minilm):
    recipe = pin(Recipe(coverage=3, revision="main"))
    assert (type(recipe), recipe.coverage, recipe.pooling) == (Recipe, 3, "mean")
    assert re.fullmatch("[0-9a-f]{40}", recipe.revision)
    assert recipe.revision == minilm.options.revision
    assert pin(recipe) is recipe


def test_directory_is_pinned_by_absolute_path_and_digest(bert, monkeypatch):
    monkeypatch.chdir(bert.parent)
    pinned = pin(EncoderOptions(encoder="bert"))
    assert pinned.encoder == str(bert)
    (bert / "README.md").write_text("Notes are no part of the model.")
    assert pin(EncoderOptions(encoder="./bert/")) == pinned

    (bert / "config.json").write_text((bert / "config.json").read_text() + " ")
    with pytest.raises(IntegrityError, match="have changed"):
        embed_texts(Encoder(pinned, RuntimeOptions()), ["a"])
    with pytest.raises(InputError, match="--revision"):
        pin(EncoderOptions(encoder="bert", revision=pinned.revision))


def test_bundle_replaces_original_directory(bert, tmp_path):
    write_module_configs(bert, ["Transformer", "Pooling", "Normalize"], {"Pooling/config.json": {}})
    (bert / "pytorch_model.bin").write_bytes(b"pickle")
    encoder = create_encoder(bert)
    expected = embed_texts(encoder, ["a b"])
    encoder.save(bundle := tmp_path / "bundle")
    shutil.rmtree(bert)
    assert not (bundle / "pytorch_model.bin").exists()
    np.testing.assert_array_equal(
        embed_texts(Encoder(encoder.options, RuntimeOptions(), bundle), ["a b"]), expected
    )


def edit_config(directory, **changes):
    path = directory / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def drop_a_weight(directory):
    weights = load_file(directory / "model.safetensors")
    del weights[next(name for name in sorted(weights) if "layer.1" in name)]
    save_file(weights, directory / "model.safetensors", {"format": "pt"})


def add_remote_code(directory):
    (directory / "custom.py").write_text(f"open({str(directory / 'ran')!r}, 'w')")
    edit_config(directory, auto_map={"AutoConfig": "custom.Config", "AutoModel": "custom.Model"})


def delete_tokenizer(directory):
    for path in directory.glob("tokenizer*"):
        path.unlink()


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (shutil.rmtree, "has no config.json"),
        (lambda f: (f / "model.safetensors").rename(f / "pytorch_model.bin"), "pickles are never"),
        (lambda f: (f / "config.json").write_text("{"), "cannot be read"),
        (lambda f: (f / "config.json").write_text("[]"), "cannot be read"),
        (lambda f: (f / "modules.json").write_text("[1]"), "cannot be read"),
        (lambda f: (f / "model.safetensors").write_bytes(b"cut"), "cannot encode text"),
        (lambda f: edit_config(f, model_type="unheard-of"), "cannot encode text"),
        (delete_tokenizer, "no vocabulary"),
        (add_remote_code, "remote code"),
        (drop_a_weight, "layer.1"),
        (lambda f: (save_model(f, "distilbert"), drop_a_weight(f)), "lacks the weights"),
        (lambda f: write_module_configs(f, ["Transformer", "Pooling", "LSTM"], {}), "LSTM module"),
        (
            lambda f: write_module_configs(
                f, ["Pooling"], {"Pooling/config.json": {"pooling_mode": ["cls", "max"]}}
            ),
            "Choose --pooling",
        ),
    ],
)
def test_an_unusable_model_is_refused_in_one_line(bert, damage, message):
    damage(bert)
    with pytest.raises(InputError, match=message) as refusal:
        embed_texts(create_encoder(bert), ["a"])
    assert "\n" not in str(refusal.value)
    assert not (bert / "ran").exists()


@pytest.mark.parametrize("name", ["not a model!", "nobody/nothing"])
def test_an_unknown_name_is_refused(name, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    with pytest.raises(InputError, match="neither a directory nor a model"):
        pin(EncoderOptions(encoder=name))


@pytest.fixture
def snapshot(bert, tmp_path, monkeypatch):
    """The snapshot of org/tiny in an offline hub cache that has no file listing."""
    write_module_configs(bert, ["Transformer", "Pooling", "Normalize"], {"Pooling/config.json": {}})
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    return shutil.copytree(bert, tmp_path / "hub/models--org--tiny/snapshots" / ("a" * 40))


def test_every_missing_or_changed_snapshot_file_is_detected(snapshot):
    pinned = pin(EncoderOptions(encoder="org/tiny", revision=snapshot.name))
    np.testing.assert_allclose(
        np.linalg.norm(embed_texts(Encoder(pinned, RuntimeOptions()), ["a b"])), 1, 1e-5
    )
    for path in [path for path in snapshot.rglob("*") if path.is_file()]:
        content = path.read_bytes()
        for damage in (path.unlink, partial(path.write_bytes, content + b" ")):
            damage()
            with pytest.raises((IntegrityError, InputError), match="org/tiny"):
                embed_texts(Encoder(pinned, RuntimeOptions()), ["a b"])
        path.write_bytes(content)


def test_stored_model_without_digest_requires_hub_listing(snapshot, minilm, monkeypatch):
    pinned = pin(EncoderOptions(encoder="org/tiny", revision=snapshot.name))
    stored = pinned.replace(encoder_digest="")
    assert pin(stored) is stored
    with pytest.raises(IntegrityError, match="no file listing"):
        embed_texts(Encoder(stored, RuntimeOptions()), ["a"])
    monkeypatch.undo()
    listed = Encoder(minilm.options.replace(encoder_digest=""), RuntimeOptions())
    np.testing.assert_array_equal(embed_texts(listed, ["a"]), embed_texts(minilm, ["a"]))


def test_declared_digest_must_match_files(bert):
    with pytest.raises(InputError, match="--encoder-digest"):
        pin(EncoderOptions(encoder=str(bert), encoder_digest="0" * 40))


@pytest.mark.parametrize(
    ("model_type", "auto_class"),
    [("nomic_bert", "AutoModel"), ("bert", "AutoModelForSequenceClassification")],
)
def test_unneeded_auto_map_is_ignored(tmp_path, model_type, auto_class):
    save_model(tmp_path, model_type)
    expected = embed_texts(create_encoder(tmp_path), ["a b"])
    (tmp_path / "custom.py").write_text("raise SystemExit")
    edit_config(tmp_path, auto_map={auto_class: "custom.Model"})
    np.testing.assert_array_equal(embed_texts(create_encoder(tmp_path), ["a b"]), expected)


@pytest.mark.parametrize("model_type", ["bert", "distilbert"])
def test_note_reports_share_of_unknown_tokens(tmp_path, model_type):
    save_model(tmp_path, model_type)
    encoder = create_encoder(tmp_path, prompt="unknown prompt ")

    def describe(text):
        table = pd.DataFrame({"text": text, "label": ["x", "y"], "date": "2024-01-01"})
        dataset = read_dataset(table, Recipe(text="text", label="label", time="date"))
        return encoder.describe_unknown_tokens(dataset[period] for period in dataset.counts)

    assert describe("a b c d e f g h i 退款") == ()
    (note,) = describe("a 退款 账单 扣费")
    assert note.startswith("75% of the tokens")
    assert "--encoder" in note
