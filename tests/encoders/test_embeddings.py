import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import transformers
from safetensors.numpy import save_file

from tempreg.compute.hardware import _has_gpu_driver, is_int16_fastest
from tempreg.data.features import Features
from tempreg.encoders import Encoder
from tempreg.encoders.backend import plan_batches
from tempreg.encoders.bert import Bert
from tempreg.errors import InputError
from tempreg.evaluation.tickets import generate_tickets
from tempreg.settings.encoder import EncoderOptions
from tempreg.settings.runtime import RuntimeOptions
from tests.encoders.models import (
    MAX_TOKENS,
    compute_cosines,
    create_encoder,
    embed_texts,
    generate_texts,
    save_model,
    write_module_configs,
)

TEXTS = generate_texts([3, 1, 150, 3, 20, 7, 3, 400])
TICKETS = list(generate_tickets(1, 60).text)
ODD = ["", " ", "\0", "Ünï 東京 🙂", "[SEP] [PAD]", "x" * 300, "refund " * 400]


def reference_states(model, tokenizer, texts, limit=MAX_TOKENS):
    with torch.no_grad():
        for text in texts:
            tokens = torch.tensor([tokenizer(text, truncation=True, max_length=limit).input_ids])
            yield model(input_ids=tokens).last_hidden_state[0].numpy()


@pytest.mark.parametrize(
    ("model_type", "options"),
    [
        ("bert", {}),
        ("bert", {"hidden_act": "relu"}),
        ("roberta", {"auto": transformers.AutoModelForMaskedLM}),
        ("xlm-roberta", {"auto": transformers.AutoModelForMaskedLM}),
        ("mpnet", {"auto": transformers.AutoModelForMaskedLM}),
        # No kernel has these widths, so torch does everything, as it does on a GPU.
        ("mpnet", {"hidden_size": 24}),
        ("distilbert", {}),
        ("gpt2", {}),
        ("t5", {}),
    ],
)
def test_each_architecture_matches_transformers(tmp_path, capfd, model_type, options):
    model = save_model(tmp_path, model_type, **options)
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path)
    expected = np.array([s.mean(axis=0) for s in reference_states(model, tokenizer, TEXTS)])
    capfd.readouterr()
    seed = torch.get_rng_state()
    verbosity = transformers.logging.get_verbosity()

    exact = embed_texts(create_encoder(tmp_path, precision="full", batch_tokens=40), TEXTS)
    np.testing.assert_allclose(exact, expected, atol=2e-5)
    assert compute_cosines(embed_texts(create_encoder(tmp_path), TEXTS), expected).min() > 0.999
    assert capfd.readouterr() == ("", "")
    assert torch.equal(torch.get_rng_state(), seed)
    assert transformers.logging.get_verbosity() == verbosity


@pytest.mark.parametrize("saved_as", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize(("integers", "min_cosine"), [(True, 0.999999), (False, 0.999)])
@pytest.mark.parametrize("model_type", ["bert", "mpnet"])
def test_bfloat16_and_int16_products_on_any_processor(
    tmp_path, monkeypatch, model_type, integers, min_cosine, saved_as
):
    model = save_model(tmp_path, model_type).to(saved_as)
    model.save_pretrained(tmp_path)
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path)
    expected = [s.mean(axis=0) for s in reference_states(model.float(), tokenizer, TEXTS)]
    monkeypatch.setattr("tempreg.encoders.embedder.is_int16_fastest", lambda: integers)
    monkeypatch.setattr("tempreg.encoders.torch_backend.get_half_dtype", lambda _: torch.bfloat16)
    assert (
        compute_cosines(embed_texts(create_encoder(tmp_path, device="cpu"), TEXTS), expected).min()
        > min_cosine
    )


def test_the_default_encoder_matches_transformers(minilm):
    name = minilm.options.encoder
    revision = minilm.options.revision
    model = transformers.AutoModel.from_pretrained(name, revision=revision)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, revision=revision)
    texts = TICKETS[:8] + ODD
    expected = np.array([s.mean(axis=0) for s in reference_states(model, tokenizer, texts, 256)])
    vectors = embed_texts(minilm, texts)
    assert compute_cosines(vectors, expected).min() > 0.9995
    np.testing.assert_allclose(np.linalg.norm(vectors, axis=1), 1, rtol=1e-5)


@pytest.mark.parametrize(
    ("declared", "option", "pool"),
    [
        ({"pooling_mode_cls_token": True, "pooling_mode_mean_tokens": False}, None, lambda s: s[0]),
        ({"pooling_mode": "lasttoken"}, None, lambda s: s[-1]),
        ({"pooling_mode": ["max"]}, None, lambda s: s.max(axis=0)),
        ({"pooling_mode": "weightedmean"}, "first", lambda s: s[0]),
    ],
)
def test_pooling_is_as_declared_unless_given(tmp_path, declared, option, pool):
    model = save_model(tmp_path)
    write_module_configs(tmp_path, ["Transformer", "Pooling"], {"Pooling/config.json": declared})
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path)
    expected = [pool(states) for states in reference_states(model, tokenizer, TEXTS)]
    vectors = embed_texts(create_encoder(tmp_path, pooling=option, precision="full"), TEXTS)
    np.testing.assert_allclose(vectors, expected, atol=2e-5)


def test_the_declared_prompt_case_limit_projection_and_norm_apply(bert):
    plain = embed_texts(create_encoder(bert, precision="full"), ["q a b"])
    files = {
        "Dense/config.json": {"activation_function": "torch.nn.modules.activation.Tanh"},
        "sentence_bert_config.json": {"max_seq_length": 5, "do_lower_case": True},
        "config_sentence_transformers.json": {"prompts": {"p": "q "}, "default_prompt_name": "p"},
    }
    write_module_configs(bert, ["Transformer", "Pooling", "Dense", "Normalize"], files)
    weight = np.random.default_rng(0).normal(size=(5, 32)).astype(np.float32)
    save_file({"linear.weight": weight}, bert / "Dense/model.safetensors")
    expected = np.tanh(plain @ weight.T)
    vectors = embed_texts(create_encoder(bert, precision="full"), ["A B c d"])
    np.testing.assert_allclose(vectors, expected / np.linalg.norm(expected), atol=1e-5)


def test_any_text_gets_a_vector(minilm):
    page = "the parcel is late " * 100
    vectors = embed_texts(minilm, [page, page * 3000, "half a pair \ud83d", *ODD])
    assert np.isfinite(vectors).all()
    np.testing.assert_allclose(vectors[0], vectors[1], atol=1e-3)
    assert embed_texts(minilm, []).shape == (0, 384)


def test_a_text_without_tokens_is_zero(tmp_path):
    save_model(tmp_path, "gpt2")
    assert embed_texts(create_encoder(tmp_path), ["", "a b"]).any(axis=1).tolist() == [False, True]


def test_repeats_are_encoded_once_and_rows_keep_their_order(bert, monkeypatch):
    encoder = create_encoder(bert, precision="full")
    alone = np.concatenate([embed_texts(encoder, [text]) for text in TEXTS])
    seen = []
    tokenize = Bert.tokenize
    monkeypatch.setattr(
        Bert,
        "tokenize",
        lambda network, texts: seen.extend(texts) or tokenize(network, texts),
    )
    monkeypatch.setattr("tempreg.encoders.embedder._MAX_TOKENIZED_TEXTS", 3)
    np.testing.assert_allclose(embed_texts(encoder, TEXTS * 50), np.tile(alone, (50, 1)), atol=1e-5)
    assert seen == TEXTS


@pytest.mark.parametrize("precision", ["auto", "full"])
def test_embedding_bits_are_independent_of_batch_and_threads(minilm, precision):
    texts = TICKETS + ODD
    one_by_one = RuntimeOptions(device="cpu", threads=1, batch_tokens=1, precision=precision)
    expected = embed_texts(Encoder(minilm.options, one_by_one), texts)
    shared = Encoder(minilm.options, RuntimeOptions(device="cpu", threads=3, precision=precision))
    with ThreadPoolExecutor(2) as pool:
        whole, some = pool.map(lambda part: embed_texts(shared, part), [texts, texts[::-5]])
    np.testing.assert_array_equal(whole, expected)
    np.testing.assert_array_equal(some, expected[::-5])


def test_batches_hold_each_sequence_once_within_the_budget():
    sequences = [[0] * length for length in (3, 0, 12, 5, 5, 1, 3)]
    assert list(plan_batches(sequences, 10)) == [[2], [3, 4], [0, 6, 5]]


def test_running_out_of_memory_names_the_setting(bert, monkeypatch):
    encoder = create_encoder(bert, precision="full")
    embed_texts(encoder, ["a"])

    def exhausted(*_):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(Bert, "compute_states", exhausted)
    with pytest.raises(InputError, match="Lower --batch-tokens"):
        embed_texts(encoder, TEXTS)


def test_features_without_texts_load_nothing():
    features = Features.from_embeddings(np.ones((2, 3), np.float32))
    assert Encoder(EncoderOptions(encoder="/absent"), RuntimeOptions()).encode(features) is features


def test_a_pinned_model_starts_without_the_network_or_transformers(minilm):
    script = f"""
import sys
sys.addaudithook(lambda event, _: event != "socket.getaddrinfo" or sys.exit("went online"))
import numpy as np
from tempreg.data.features import Features
from tempreg.encoders import Encoder
from tempreg.settings.encoder import EncoderOptions
from tempreg.settings.runtime import RuntimeOptions
encoder = Encoder(EncoderOptions(**{minilm.options.model_dump()}), RuntimeOptions())
assert "torch" not in sys.modules
none = np.empty((1, 0))
print(encoder.encode(Features(none, none, True, np.array(["hello"], object))).numbers.shape)
assert "transformers" not in sys.modules
assert ("torch" not in sys.modules) == {is_int16_fastest() and not _has_gpu_driver()}
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (done.stdout, done.stderr) == ("(1, 384)\n", "")
