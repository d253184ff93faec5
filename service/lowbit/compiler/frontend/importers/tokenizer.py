"""Makes a repository's tokenizer into one ``tokenizer.json`` that neither pads nor truncates."""

from typing import Any, Literal

import msgspec

from lowbit.compiler.frontend.importers.repository import Repository
from lowbit.errors import ModelError

_Json = dict[str, Any]
_WORD_PIECE = ("bert", "distilbert", "mpnet", "electra", "mobilebert")
_ROLES = ("unk", "pad", "cls", "sep", "mask")
_BERT_TOKENS = dict(zip(_ROLES, ("[UNK]", "[PAD]", "[CLS]", "[SEP]", "[MASK]"), strict=True))
_ROBERTA_TOKENS = dict(zip(_ROLES, ("<unk>", "<pad>", "<s>", "</s>", "<mask>"), strict=True))
_NORMALIZER_SETTINGS = {
    "do_lower_case": "lowercase",
    "strip_accents": "strip_accents",
    "tokenize_chinese_chars": "handle_chinese_chars",
}
_TOKEN_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")


class TokenizerConfig(msgspec.Struct):
    tokenizer_class: str | None = None
    model_max_length: float | None = None
    truncation_side: Literal["left", "right"] = "right"
    model_input_names: list[str] | None = None
    added_tokens_decoder: dict[str, _Json] = {}


def read_tokenizer(repository: Repository, folder: str, model_type: str, lower_case: bool) -> bytes:
    """As in transformers, what tokenizer_config.json states prevails over tokenizer.json."""
    stated = repository.json(folder + "tokenizer_config.json", _Json)
    if repository.has(folder + "tokenizer.json"):
        tokenizer = repository.json(folder + "tokenizer.json", _Json)
    else:
        tokenizer = _from_vocabulary(repository, folder, model_type, stated)
    normalizer, splitter = tokenizer.get("normalizer") or {}, tokenizer.get("pre_tokenizer") or {}
    is_generic = str(stated.get("tokenizer_class")).startswith(("PreTrained", "TokenizersBackend"))
    if normalizer.get("type") == "BertNormalizer" and not is_generic:
        normalizer |= {own: stated[name] for name, own in _NORMALIZER_SETTINGS.items() if name in stated}
    if splitter.get("type") == "ByteLevel" and stated.get("add_prefix_space") is not None and not is_generic:
        splitter["add_prefix_space"] = stated["add_prefix_space"]
    if lower_case:
        steps = [{"type": "Lowercase"}, *normalizer.get("normalizers", [normalizer] if normalizer else [])]
        tokenizer["normalizer"] = {"type": "Sequence", "normalizers": steps}
    return msgspec.json.encode(tokenizer | {"truncation": None, "padding": None})


def _from_vocabulary(repository: Repository, folder: str, model_type: str, stated: _Json) -> _Json:
    config = repository.json(folder + "tokenizer_config.json", TokenizerConfig)
    kind = (config.tokenizer_class or model_type).removesuffix("Fast").removesuffix("Tokenizer").lower()
    if kind in _WORD_PIECE and repository.has(folder + "vocab.txt") and stated.get("do_basic_tokenize", True):
        defaults = _BERT_TOKENS if kind != "mpnet" else _ROBERTA_TOKENS | {"unk": "[UNK]"}
        build = _word_piece
    elif kind == "roberta" and repository.has(folder + "vocab.json"):
        defaults, build = _ROBERTA_TOKENS, _byte_pairs
    else:
        raise ModelError(
            f"{repository.name} has no tokenizer.json, nor the vocabulary of a BERT or RoBERTa tokenizer;"
            " load the model and its tokenizer with transformers, save both with save_pretrained, and compile"
            " that folder."
        )
    named = stated | repository.json(folder + "special_tokens_map.json", _Json)
    given = {role: named.get(f"{role}_token") or default for role, default in defaults.items()}
    special = {
        role: token if isinstance(token, dict) else {"content": token} for role, token in given.items()
    }
    tokenizer = build(repository, folder, special["unk"]["content"])
    vocabulary = tokenizer["model"]["vocab"]
    if missing := [
        special[role]["content"] for role in ("cls", "sep") if special[role]["content"] not in vocabulary
    ]:
        raise ModelError(f"The vocabulary of {repository.name} lacks its special token {missing[0]!r}.")
    first, separator = (
        [special[role]["content"], vocabulary[special[role]["content"]]] for role in ("cls", "sep")
    )
    processor: _Json = {"type": "BertProcessing", "cls": first, "sep": separator}
    if kind in ("mpnet", "roberta"):
        processor |= {"type": "RobertaProcessing", "trim_offsets": True, "add_prefix_space": False}

    extra = repository.json(folder + "added_tokens.json", dict[str, int])
    added = {number: {"content": text, "normalized": True} for text, number in extra.items()}
    for token in special.values():
        if (number := (extra | vocabulary).get(token["content"])) is not None:
            added[number] = token | {"special": True, "normalized": False}
    added |= {int(number): token for number, token in config.added_tokens_decoder.items()}
    added_tokens = [
        {"id": number, "content": token["content"], **{flag: bool(token.get(flag)) for flag in _TOKEN_FLAGS}}
        for number, token in sorted(added.items())
    ]
    return {
        "version": "1.0",
        "added_tokens": added_tokens,
        "post_processor": processor,
        "decoder": None,
    } | tokenizer


def _word_piece(repository: Repository, folder: str, unknown: str) -> _Json:
    words = repository.text(folder + "vocab.txt").removesuffix("\n").split("\n")
    return {
        "normalizer": {
            "type": "BertNormalizer",
            "clean_text": True,
            "handle_chinese_chars": True,
            "strip_accents": None,
            "lowercase": True,
        },
        "pre_tokenizer": {"type": "BertPreTokenizer"},
        "model": {
            "type": "WordPiece",
            "unk_token": unknown,
            "continuing_subword_prefix": "##",
            "max_input_chars_per_word": 100,
            "vocab": {word: number for number, word in enumerate(words)},
        },
    }


def _byte_pairs(repository: Repository, folder: str, unknown: str) -> _Json:
    lines = repository.text(folder + "merges.txt").split("\n")
    return {
        "normalizer": None,
        "pre_tokenizer": {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True},
        "model": {
            "type": "BPE",
            "vocab": repository.json(folder + "vocab.json", dict[str, int]),
            "merges": [line for line in lines if line and not line.startswith("#version")],
        },
    }
