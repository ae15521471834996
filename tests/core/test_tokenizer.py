import json

import pytest
import tokenizers
from support import SMALL_MODEL
from tokenizers import decoders, models, normalizers, processors

from untuned.errors import ModelError
from untuned.hub import Checkpoint
from untuned.tokenizer import Detokenizer, Tokenizer


def llama_like(folder, template=None, **config):
    """A SentencePiece-style tokenizer: a marked first space, and bytes for unknown characters."""
    names = ["<unk>", "<s>", "</s>", "▁", "a", "b", "▁a", *(f"<0x{i:02X}>" for i in range(256))]
    vocabulary = {name: i for i, name in enumerate(names)}
    backend = tokenizers.Tokenizer(models.BPE(vocabulary, [("▁", "a")], byte_fallback=True))
    backend.add_special_tokens(["<s>", "</s>"])
    backend.normalizer = normalizers.Sequence(
        [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    )
    backend.decoder = decoders.Sequence(
        [
            decoders.Replace("▁", " "),
            decoders.ByteFallback(),
            decoders.Fuse(),
            decoders.Strip(" ", 1),
        ]
    )
    if template:
        specials = [("<s>", 1), ("</s>", 2)]
        backend.post_processor = processors.TemplateProcessing(template, special_tokens=specials)
    backend.enable_truncation(5)
    backend.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"bos_token": "<s>"} | config))
    return Tokenizer(Checkpoint.open(str(folder)))


@pytest.mark.parametrize(
    ("template", "config"),
    [("<s> $A", {}), ("<s> $A </s>", {"add_bos_token": True}), (None, {"add_bos_token": True})],
)
def test_exactly_one_bos_and_no_eos_whatever_the_text(tmp_path, template, config):
    tokenizer = llama_like(tmp_path, template, **config)
    ids = tokenizer.encode("<s>a b</s> a a a a a a")
    assert (ids[0], ids.count(1), ids.count(2)) == (1, 1, 0)
    assert tokenizer.decode(ids) == "<s>a b</s> a a a a a a"


def test_no_bos_where_the_model_has_none_and_control_strings_stay_text():
    tokenizer = Tokenizer(Checkpoint.open(SMALL_MODEL))
    text = "<|endoftext|> and <|im_start|>"
    ids = tokenizer.encode(text)
    assert not {0, 1} & set(ids)
    assert tokenizer.decode(ids) == text


def test_sentencepiece_spaces_and_bytes_survive_streaming(tmp_path):
    tokenizer = llama_like(tmp_path, "<s> $A")
    ids = tokenizer.encode("b a  a\n🦩é a")
    detokenizer = Detokenizer(tokenizer, ids[:3])
    assert "".join(map(detokenizer.add, ids[3:])) == " a  a\n🦩é a"


def test_folder_without_a_tokenizer_names_the_flag(tmp_path):
    with pytest.raises(ModelError, match="--tokenizer"):
        Tokenizer(Checkpoint.open(str(tmp_path)))
