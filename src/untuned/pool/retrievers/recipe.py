"""How an embedding model wants to be used, read from its sentence-transformers files."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from untuned.disk import checksum, digest
from untuned.errors import ModelError, UnsupportedModel
from untuned.hub import locate, read_json

_DESCRIPTION = ("*config*.json", "modules.json", "tokenizer.json", "*_Dense/model.safetensors")
_MODEL_SUFFIXES = (".json", ".txt", ".safetensors", ".bin", ".onnx", ".onnx_data")
_OLD_POOLING_KEYS = {
    "cls": "cls_token",
    "max": "max_tokens",
    "mean": "mean_tokens",
    "mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "weightedmean": "weightedmean_tokens",
    "lasttoken": "lasttoken",
}
_E5 = re.compile(r"\be5-(small|base|large)(?!-instruct)")


@dataclass(frozen=True, slots=True)
class Recipe:
    """Everything but the encoder's weights."""

    name: str
    folder: Path
    """Holds the encoder's config and tokenizer."""
    config: dict[str, Any]
    identity: str
    """Differs between any two models, and after a model's files change."""
    max_tokens: int
    lowercase: bool
    query_prefix: str
    document_prefix: str
    pooling: tuple[str, ...]
    pools_prefix: bool
    """Whether the prefix's tokens count in the pooling."""
    layers: tuple[tuple[str, Path], ...]
    """The 'Dense' and 'Normalize' steps after pooling, with their folders."""
    cosine: bool

    @classmethod
    def read(cls, name: str) -> "Recipe":
        """With no sentence-transformers files, Contriever's way: mean pooling and dot product."""
        root = locate(name, _DESCRIPTION)
        modules = [
            (module["type"].rpartition(".")[2], root / module["path"])
            for module in read_json(root / "modules.json")
        ]
        folders = dict(modules)
        if unknown := folders.keys() - {"Transformer", "Pooling", "Dense", "Normalize"}:
            raise UnsupportedModel(
                f"The retriever '{name}' has a {min(unknown)} module, which untuned cannot run. "
                "Choose a transformer with pooling, or bm25."
            )
        folder = folders.get("Transformer", root)
        if not (config := read_json(folder / "config.json")):
            raise ModelError(f"The retriever '{name}' has no config.json. Give an embedding model.")
        pooling = read_json(folders["Pooling"] / "config.json") if "Pooling" in folders else {}
        options = read_json(folder / "sentence_bert_config.json")
        usage = read_json(root / "config_sentence_transformers.json")
        origin = config.get("_name_or_path") or ""
        query_prefix, document_prefix = _prefixes(usage, f"{Path(name).name} {origin}")
        # An ONNX export often leaves out the files that would have asked for cosines.
        is_sentence_model = bool(modules) or origin.startswith("sentence-transformers/")
        return cls(
            name,
            folder,
            config,
            _identity(name, root),
            options.get("max_seq_length") or _longest_input(folder, config),
            bool(options.get("do_lower_case")),
            query_prefix,
            document_prefix,
            _pooling_modes(pooling),
            pooling.get("include_prompt", True),
            tuple(module for module in modules if module[0] in ("Dense", "Normalize")),
            is_sentence_model and usage.get("similarity_fn_name") != "dot",
        )

    def fetch(self, *patterns: str) -> list[Path]:
        """The encoder's files that match, downloaded if need be."""
        locate(self.name, ["config.json", *patterns])
        return [path for pattern in patterns for path in sorted(self.folder.glob(pattern))]


def _identity(name: str, root: Path) -> str:
    if not Path(name).expanduser().is_dir():
        return digest(name.lower(), root.name)
    files = sorted([*root.glob("*"), *root.glob("[0-9]_*/*"), *root.glob("onnx/model.onnx*")])
    return digest(*(checksum(path) for path in files if path.suffix in _MODEL_SUFFIXES))


def _prefixes(usage: dict[str, Any], names: str) -> tuple[str, str]:
    prompts = {kind: text for kind, text in (usage.get("prompts") or {}).items() if text}
    if not prompts and _E5.search(names.lower()):
        # Only E5's model card states this. It asks for "query: " on both sides of like texts.
        return "query: ", "query: "
    default = prompts.get(usage.get("default_prompt_name"), "")
    document = (prompts[kind] for kind in ("document", "passage", "corpus") if kind in prompts)
    return prompts.get("query", default), next(document, default)


def _pooling_modes(config: dict[str, Any]) -> tuple[str, ...]:
    old = [mode for mode, key in _OLD_POOLING_KEYS.items() if config.get(f"pooling_mode_{key}")]
    modes = config.get("pooling_mode") or old or "mean"
    return (modes,) if isinstance(modes, str) else tuple(modes)


def _longest_input(folder: Path, config: dict[str, Any]) -> int:
    stated = read_json(folder / "tokenizer_config.json").get("model_max_length") or 512
    return int(min(stated, config.get("max_position_embeddings") or 512))
