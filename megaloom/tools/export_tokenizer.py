"""An export's tokenizer, from which transformers 4 and 5 both get the ids that the model was trained on."""

from __future__ import annotations  # Another release of tokenizers may lack the classes that they name.

import json
import re
from pathlib import Path
from typing import Any

import tokenizers

from megaloom.data.tokenizers import bpe_classes, sentencepiece_files
from megaloom.data.tokenizers import files as tokenizer_files
from megaloom.data.tokenizers.files import CONFIG, END_OF_TEXT, TOKENIZER_JSON
from megaloom.data.tokenizers.framing import Frame, frame_of, set_frame
from megaloom.data.tokenizers.tokenizer import GENERIC_CLASS, Tokenizer
from megaloom.data.tokenizers.vocabulary import special_ids
from megaloom.models.huggingface.usage import Usage
from megaloom.training.console import warn
from megaloom.training.run.usage import prompt_prefix
from megaloom.training.saved_models import SavedModel, SavedRun

# The generic class has no defaults, so those of the class that it replaces are spelled out.
_USUAL_NAMES = {
    "bos_token": ("<s>", "<bos>"),
    "unk_token": ("<unk>", "[UNK]"),
    "pad_token": ("<pad>", "[PAD]"),
    "mask_token": ("[MASK]", "<mask>"),
    "cls_token": ("[CLS]",),
    "sep_token": ("[SEP]",),
}
_CLASS_NAMES = {"GPT2": ("bos_token", "unk_token"), "Qwen2": ("unk_token", "pad_token")}  # All END_OF_TEXT.


def write_tokenizer(folder: Path, tokenizer: Tokenizer, saved: SavedModel, usage: Usage) -> dict[str, int]:
    """Returns the ids of bos_token and its kind."""
    contents = tokenizer._saved_files()
    if TOKENIZER_JSON not in contents:
        warn("No tokenizer.json can stand for this SentencePiece model, so transformers 4 may not load it.")
        tokenizer_files.write_folder(folder, contents)
        return {}
    backend = tokenizers.Tokenizer.from_str(contents[TOKENIZER_JSON].decode())
    # The config alone then names the tokens. The two older files would overrule it.
    config = json.loads(contents.pop("special_tokens_map.json", b"{}"))
    stored = json.loads(contents[CONFIG])
    config |= {key: value for key, value in stored.items() if value or key not in config}
    contents.pop("added_tokens.json", None)

    objective = saved.provider.objective()["name"]
    if isinstance(saved, SavedRun):
        _add_special_tokens(backend, config, tokenizer, saved)
        _frame_as_trained(backend, tokenizer, saved, usage)
    elif objective == "masked_words" and frame_of(backend) == Frame():  # A vocab.txt leaves it to the class.
        _frame_as_trained(backend, tokenizer, saved, usage)
    _name_tokens(backend, config, tokenizer)

    if re.search("Llama|Gemma", str(config.get("tokenizer_class"))):
        config.setdefault("padding_side", "left")
    # A model's own class builds a tokenizer anew, by its own rules, from the vocabulary alone.
    config["tokenizer_class"] = GENERIC_CLASS
    # transformers 4 would hand a decoder segment ids, which Llama refuses and GPT-2 adds to its input.
    segments = ["token_type_ids"] if objective == "masked_words" else []
    config["model_input_names"] = ["input_ids", *segments, "attention_mask"]
    frame, rules = frame_of(backend), json.loads(backend.to_str())
    config |= {"add_bos_token": bool(frame.before), "add_eos_token": bool(frame.after)}
    # transformers 4 overwrites the file's with this.
    if "add_prefix_space" in (rules["pre_tokenizer"] or {}):
        config["add_prefix_space"] = rules["pre_tokenizer"]["add_prefix_space"]

    contents[TOKENIZER_JSON] = backend.to_str().encode()
    note = config.pop(sentencepiece_files.NOTE, None)
    if note and note["file"] in contents and backend.get_vocab_size() == tokenizer.vocab_size:
        config |= sentencepiece_files.note(note["file"], note["class"], contents[TOKENIZER_JSON])
    contents[CONFIG] = (json.dumps(config, indent=2) + "\n").encode()
    tokenizer_files.write_folder(folder, contents)

    family = saved.provider.huggingface
    model_type = family.model_type if family else getattr(saved.provider, "config", {}).get("model_type")
    if model_type == "qwen2" and not _cuts_like_qwen(rules):
        warn(
            "For a qwen2 model, AutoTokenizer of transformers 5 cuts text by Qwen's rules, and gives other ids than "
            f"this tokenizer. Load it with {GENERIC_CLASS}.from_pretrained(), which gives those of training."
        )
    ids = {role: backend.token_to_id(_text(config[role])) for role in _roles(config)}
    return {role: number for role, number in ids.items() if number is not None}


def _add_special_tokens(
    backend: tokenizers.Tokenizer, config: dict[str, Any], tokenizer: Tokenizer, saved: SavedModel
) -> None:
    """Those that the run gave the last ids, after fillers for the ids that nothing stands for."""
    size = saved.provider.vocab_size
    assert size is not None
    special = special_ids(tokenizer, size, saved.provider.special_tokens())
    lacking = {number: name for name, number in special.items() if tokenizer.token_id(name) is None}
    if lacking:
        added = [lacking.get(n, f"<|unused_{n}|>") for n in range(tokenizer.vocab_size, size)]
        backend.add_special_tokens(added)
        if any(backend.token_to_id(name) != number for number, name in lacking.items()):
            warn(
                f"The tokenizer's ids have gaps, so it can't give {lacking[size - 1]} and its kind the run's ids."
            )
    config |= {role: names[0] for role, names in _USUAL_NAMES.items() if names[0] in special}


def _frame_as_trained(
    backend: tokenizers.Tokenizer, tokenizer: Tokenizer, saved: SavedModel, usage: Usage
) -> None:
    own, objective = frame_of(backend), saved.provider.objective()["name"]
    data = saved.checkpoint.config.get("data") or {} if isinstance(saved, SavedRun) else {}
    eod = tokenizer.eod if data.get("eod_token") is None else data["eod_token"]
    end = () if eod is None or backend.id_to_token(eod) is None else (eod,)
    if objective == "masked_words":
        first, last = (backend.token_to_id(name) for name in ("[CLS]", "[SEP]"))
        if first is not None and last is not None:
            set_frame(backend, Frame((first,), (last,)), segments=True)
    elif objective == "corrupted_spans":
        set_frame(backend, Frame((), end))
    elif objective == "next_token":
        begin = tuple(prompt_prefix(usage, tokenizer))
        set_frame(backend, Frame(begin, end if own.after == end else ()))
        if own.before and not begin:
            warn(
                f"The run's documents did not begin with {tokenizer.decode(own.before)}, so the exported tokenizer "
                "does not put it before a text."
            )


def _name_tokens(backend: tokenizers.Tokenizer, config: dict[str, Any], tokenizer: Tokenizer) -> None:
    special = {token.content for token in backend.get_added_tokens_decoder().values() if token.special}
    by_class = _CLASS_NAMES.get(re.sub("Tokenizer(Fast)?$", "", str(config.get("tokenizer_class"))), ())
    templates = "".join(map(str, tokenizer.chat_templates.values()))
    for role, names in _USUAL_NAMES.items():
        found = [name for name in (*names, *([END_OF_TEXT] if role in by_class else [])) if name in special]
        if found and role not in templates:  # A template wrote nothing for it in training.
            config.setdefault(role, found[0])
    # transformers would make up an id beyond the embedding for a token that the vocabulary lacks.
    config |= {role: None for role in _roles(config) if backend.token_to_id(_text(config[role])) is None}
    if isinstance(extra := config.get("additional_special_tokens"), list):
        known = [_text(token) for token in extra if backend.token_to_id(_text(token)) is not None]
        config["additional_special_tokens"] = known
    config |= {role: _text(config[role]) for role in _roles(config)}


def _roles(config: dict[str, Any]) -> list[str]:
    return [key for key, value in config.items() if key.endswith("_token") and isinstance(value, str | dict)]


def _text(token: Any) -> str:
    return str(token.get("content") if isinstance(token, dict) else token)


def _cuts_like_qwen(rules: dict[str, Any]) -> bool:
    qwen = tokenizers.Tokenizer(tokenizers.models.BPE())
    bpe_classes.CLASSES["Qwen2"].adapt(qwen, {}, add_prefix_space=False)
    theirs = json.loads(qwen.to_str())
    first, expected = ((each["pre_tokenizer"] or {}).get("pretokenizers", [])[:1] for each in (rules, theirs))
    return rules["normalizer"] == theirs["normalizer"] and first == expected
