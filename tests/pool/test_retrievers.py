"""Each way of running an embedding model, against transformers."""

import json
import shutil
import sys

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import save_file

from untuned import Pool
from untuned.errors import MissingExtra, ModelError
from untuned.hub import locate
from untuned.pool.retrievers.embedder import Embedder
from untuned.settings import DEFAULT_RETRIEVER

pytestmark = pytest.mark.usefixtures("home")
TEXTS = ["Where do penguins live?", "Explain tides. " * 200, "naïve café 🙂", "x = [1, 2][0]"]
TINY = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}


def minilm():
    return locate(DEFAULT_RETRIEVER, ["*.json", "model.safetensors"])


def states(folder, text, limit=512):
    tokens = transformers.AutoTokenizer.from_pretrained(folder)(
        text.strip(), truncation=True, max_length=limit, return_tensors="pt"
    )
    with torch.no_grad():
        model = transformers.AutoModel.from_pretrained(folder)
        return model(input_ids=tokens.input_ids).last_hidden_state[0].numpy()


def unit(vector):
    return vector / np.linalg.norm(vector)


def tiny(folder, kind="bert", seed=0):
    torch.manual_seed(seed)
    config = transformers.AutoConfig.for_model(
        kind, vocab_size=30522, intermediate_size=32, initializer_range=0.3, **TINY
    )
    transformers.AutoModel.from_config(config).save_pretrained(folder)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(minilm() / name, folder / name)
    return str(folder)


def describe(folder, pooling, modules=(), **usage):
    paths = {"Transformer": "", "Pooling": "1_Pooling"} | {kind: f"2_{kind}" for kind in modules}
    listed = [{"type": f"sentence_transformers.models.{k}", "path": p} for k, p in paths.items()]
    (folder / "1_Pooling").mkdir()
    (folder / "1_Pooling/config.json").write_text(json.dumps(pooling))
    (folder / "modules.json").write_text(json.dumps(listed))
    (folder / "config_sentence_transformers.json").write_text(json.dumps(usage))


@pytest.mark.parametrize(
    ("name", "least"), [(DEFAULT_RETRIEVER, 0.997), ("Xenova/all-MiniLM-L6-v2", 0.99999)]
)
def test_minilm_agrees_with_transformers_and_needs_no_torch(name, least, monkeypatch):
    texts = [TEXTS[0], "Explain tides. " * 40, *TEXTS[2:]]
    expected = [unit(states(minilm(), text).mean(axis=0)) for text in texts]
    monkeypatch.setitem(sys.modules, "torch", None)
    monkeypatch.setitem(sys.modules, "transformers", None)
    assert np.vecdot(Embedder(name).documents(texts), expected) == pytest.approx(1, abs=1 - least)


def test_e5_gets_its_prefix():
    embedder = Embedder(name := "intfloat/e5-small-v2")
    folder = locate(name, ["config.json"])
    expected = unit(states(folder, f"query: {TEXTS[0]}").mean(axis=0))
    np.testing.assert_allclose(embedder.query(TEXTS[0]), expected, atol=1e-5)


@pytest.mark.parametrize("kind", ["bert", "electra"])
def test_a_bare_encoder_is_used_as_contriever_is(tmp_path, kind):
    folder = tiny(tmp_path / "model", kind)
    vectors = np.array([states(folder, text).mean(axis=0) for text in TEXTS])
    pool = Pool("mine")
    for text in TEXTS:
        pool.add(text, "x")
    scores = {demo.question: demo.score for demo in pool.search(TEXTS[0], retriever=folder)}
    assert [scores[text] for text in TEXTS] == pytest.approx(vectors @ vectors[0], abs=1e-3)
    assert scores[TEXTS[0]] > 2


def test_contriever_s_kind_of_weights_file_runs_on_torch(tmp_path, monkeypatch):
    folder = tiny(tmp_path / "model")
    expected = Embedder(folder).query(TEXTS[0])
    weights = transformers.AutoModel.from_pretrained(folder).state_dict()
    torch.save(weights, tmp_path / "model/pytorch_model.bin")
    (tmp_path / "model/model.safetensors").unlink()
    np.testing.assert_allclose(Embedder(folder).query(TEXTS[0]), expected, atol=1e-4)
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(MissingExtra, match="'torch' extra"):
        Embedder(folder)


@pytest.mark.parametrize(
    ("pooling", "pool"),
    [
        ({"pooling_mode_cls_token": True}, lambda rows: rows[0]),
        ({"pooling_mode": ["lasttoken", "max"]}, lambda rows: np.r_[rows[-1], rows.max(axis=0)]),
        ({"pooling_mode": "mean", "include_prompt": False}, lambda rows: rows[3:].mean(axis=0)),
    ],
)
def test_a_model_s_own_pooling_and_prompts_are_used(tmp_path, pooling, pool):
    folder = tiny(tmp_path / "model")
    describe(tmp_path / "model", pooling, prompts={"query": "find: ", "document": "text: "})
    embedder = Embedder(folder)
    found = {"find: ": embedder.query(TEXTS[0]), "text: ": embedder.documents(TEXTS[:1])[0]}
    for prefix, vector in found.items():
        np.testing.assert_allclose(vector, unit(pool(states(folder, prefix + TEXTS[0]))), atol=1e-4)


def test_a_dense_layer_and_dot_similarity_are_followed(tmp_path):
    folder = tiny(tmp_path / "model")
    describe(tmp_path / "model", {}, ["Dense"], similarity_fn_name="dot")
    (tmp_path / "model/2_Dense").mkdir()
    weights = {"linear.weight": torch.randn(4, 16), "linear.bias": torch.randn(4)}
    save_file(weights, tmp_path / "model/2_Dense/model.safetensors")
    weight, bias = (tensor.numpy() for tensor in weights.values())
    expected = np.tanh(weight @ states(folder, TEXTS[0]).mean(axis=0) + bias)
    np.testing.assert_allclose(Embedder(folder).query(TEXTS[0]), expected, atol=1e-4)


def test_vectors_of_two_models_never_mix_even_in_one_folder(tmp_path):
    Pool("mine").add(TEXTS[0], "x")
    for seed in (1, 2):
        folder = tiny(tmp_path / "model", seed=seed)
        vector = states(folder, TEXTS[0]).mean(axis=0)
        (demo,) = Pool("mine").search(TEXTS[0], retriever=folder)
        assert demo.score == pytest.approx(vector @ vector, abs=1e-3)


def test_an_unusable_retriever_is_explained(tmp_path):
    with pytest.raises(ModelError, match=r"no config\.json"):
        Embedder(str(tmp_path))
    folder = tiny(tmp_path / "model")
    (tmp_path / "model/model.safetensors").write_bytes(b"not weights")
    with pytest.raises(ModelError, match="cannot be loaded"):
        Embedder(folder)
    describe(tmp_path / "model", {}, ["LSTM"])
    with pytest.raises(ModelError, match="LSTM module"):
        Embedder(folder)
