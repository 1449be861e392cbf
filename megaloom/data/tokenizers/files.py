"""The files in which tokenizers are kept: finding them, reading them and writing them."""

from __future__ import annotations  # Another release of tokenizers may lack the classes that they name.

import json
import os
import re
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import tokenizers
from tokenizers import decoders, models, normalizers, pre_tokenizers

from megaloom.core import hub
from megaloom.core.errors import UserError, either
from megaloom.core.files import replace_durably
from megaloom.core.paths import is_there, local_path
from megaloom.data.text_encoding import printable, read_text
from megaloom.data.tokenizers import bpe_classes, sentencepiece_files
from megaloom.data.tokenizers.release import check_release

END_OF_TEXT = "<|endoftext|>"
CONFIG = "tokenizer_config.json"
TOKENIZER_JSON = "tokenizer.json"
WHAT_IS_ACCEPTED = (
    "Give a Hugging Face name or folder, a tokenizer.json, a vocab.json with merges.txt beside it, "
    'a vocab.txt, a SentencePiece .model, or "bytes".'
)

_MODEL_FILES = (TOKENIZER_JSON, *sentencepiece_files.NAMES, "vocab.json", "vocab.txt")  # By preference.
_MODEL_CONFIG = "config.json"
_TEMPLATE, _NAMED_TEMPLATES = "chat_template.jinja", "additional_chat_templates/*.jinja"
_COMPANIONS = ("special_tokens_map.json", "added_tokens.json", _TEMPLATE, "chat_template.json")
_ADDED_TOKEN_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")


@dataclass(frozen=True)
class TokenizerSettings:
    """What a Hugging Face folder says about its tokenizer beyond the vocabulary."""

    config: dict[str, Any] = field(default_factory=dict)
    files: dict[str, bytes] = field(default_factory=dict)  # Carried along as they are.
    eos_token: str | None = None
    added_tokens: dict[int, dict[str, Any]] = field(default_factory=dict)
    named_tokens: dict[str, str] = field(default_factory=dict)  # Such as bos_token.
    bpe_class: str = "GPT2"  # How text is cut, if all there is is a vocab.json.
    piece_class: str = sentencepiece_files.PLAIN  # The same for a SentencePiece model.

    @property
    def chat_templates(self) -> dict[str, str]:
        """By name. A lone one is called "default"."""
        if _TEMPLATE in self.files:
            return {"default": self.files[_TEMPLATE].decode()}
        match self.config.get("chat_template"):
            case str(template):
                return {"default": template}
            case dict(named):
                return named
            case list(entries) if all(isinstance(entry, dict) for entry in entries):
                return {str(entry.get("name")): entry.get("template") for entry in entries}
        return {}

    def with_chat_template(self, spec: str) -> TokenizerSettings:
        """With one template in the place of its own: the name of one of those, a Jinja file, or Jinja text."""
        own = self.chat_templates
        if spec in own or re.search("{[{%]", spec):
            return self._with_templates({"default": own.get(spec, spec)})
        if not os.path.isfile(path := os.path.expanduser(spec)):
            names = f", or the name of one of the tokenizer's ({either(own)})" if len(own) > 1 else ""
            advice = f"Give a Jinja template's path or text{names}."
            raise UserError(printable(f"data.chat_template={spec} is no file. {advice}"))
        return self._with_templates({"default": read_text(Path(path))})

    def _with_templates(self, templates: dict[str, str]) -> TokenizerSettings:
        """They go into the config, which every release of transformers reads, and which needs no subfolder."""
        entries = [{"name": name, "template": template} for name, template in templates.items()]
        value = templates["default"] if templates.keys() == {"default"} else entries
        files = {name: content for name, content in self.files.items() if "chat_template" not in name}
        return replace(self, config=self.config | {"chat_template": value}, files=files)


def locate(spec: str) -> tuple[Path, TokenizerSettings]:
    """The file that holds a tokenizer's vocabulary, fetched if need be, and the settings beside it."""
    path = Path(spec).expanduser()
    if os.path.isfile(path):
        # A file under a name of its own does not belong with whatever else is in its folder.
        in_hub_layout = path.name in (TOKENIZER_JSON, "vocab.json", "vocab.txt")
        return path, _settings_for(path) if in_hub_layout else TokenizerSettings()
    folder = path if spec and os.path.isdir(path) else _download(spec)
    for name in _MODEL_FILES:
        if _is_file(folder / name):
            settings = _settings_for(folder / name)
            if name == TOKENIZER_JSON:
                original = sentencepiece_files.original_of(folder / name, settings.config)
                if original is not None and _is_file(folder / original):
                    return folder / original, _settings_for(folder / original)
            return folder / name, settings
    raise UserError(f"{spec} holds no tokenizer. {WHAT_IS_ACCEPTED}")


def read_backend(path: Path, settings: TokenizerSettings) -> tokenizers.Tokenizer:
    """Read a tokenizer.json, a BPE's vocab.json or a WordPiece vocab.txt."""
    check_release()
    try:
        text = read_text(path)
        # Megatron's scripts call a WordPiece vocabulary bert-vocab.json.
        if path.suffix.lower() == ".txt" or re.search(r"^\[UNK\][ \t]*$", text, re.MULTILINE):
            backend = _read_wordpiece(path, settings)
        elif re.search(r'"model"\s*:\s*\{', text):
            backend = tokenizers.Tokenizer.from_str(text)
        else:
            backend = _read_bpe(path, _read_json(path), settings)
    except UserError:
        raise
    except Exception as error:  # The library raises nothing narrower.
        raise UserError(f"{path} is not a usable tokenizer: {error}") from error

    already_added = backend.get_added_tokens_decoder()
    for number, token in sorted(settings.added_tokens.items()):
        if number not in already_added:
            flags = {flag: token[flag] for flag in _ADDED_TOKEN_FLAGS if flag in token}
            backend.add_tokens([tokenizers.AddedToken(token["content"], **flags)])
            if backend.token_to_id(token["content"]) != number:
                raise UserError(
                    f"{path.parent} adds {token['content']!r} as id {number}, which does not fit "
                    f"{path.name}. Copy all of the tokenizer's files from one place."
                )
    return backend


def merges_beside(vocabulary: Path) -> list[Path]:
    """Where a BPE's merges may be, by preference: gpt2-vocab.json goes with gpt2-merges.txt."""
    names = (vocabulary.stem.replace("vocab", "merges") + ".txt", "merges.txt")
    return [vocabulary.with_name(name) for name in names]


def write_folder(folder: Path, contents: dict[str, bytes]) -> None:
    folder = local_path(folder, "--output")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for name, content in contents.items():
            replace_durably(folder / name, content)
        # What an earlier tokenizer left here would be read in place of this one, or mixed with it.
        written = next(name for name in _MODEL_FILES if name in contents)
        for name in (*_MODEL_FILES[: _MODEL_FILES.index(written)], *_COMPANIONS):
            if name not in contents:
                (folder / name).unlink(missing_ok=True)
    except OSError as error:
        raise UserError(f"The tokenizer cannot be written to {folder}: {error.strerror}.") from error


def byte_level(model: models.Model, add_prefix_space: bool = False) -> tokenizers.Tokenizer:
    """GPT-2's handling of text around a model."""
    backend = tokenizers.Tokenizer(model)
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=add_prefix_space)
    backend.decoder = decoders.ByteLevel()
    return backend


def byte_backend() -> tokenizers.Tokenizer:
    """A BPE with no merges, in which each byte's id is its value."""
    check_release()
    # The library spells a visible byte as itself, and the others, in order, with the letters after 255.
    alphabet = set(pre_tokenizers.ByteLevel.alphabet())
    stand_ins = iter(sorted(letter for letter in alphabet if ord(letter) > 255))
    vocab = {chr(byte) if chr(byte) in alphabet else next(stand_ins): byte for byte in range(256)}
    backend = byte_level(models.BPE(vocab, []))
    backend.add_special_tokens([END_OF_TEXT])
    return backend


def _download(name: str) -> Path:
    """Fetch the files that will be read, and no others, so that a cache of just those does offline."""
    if not hub.is_name(name) or name.endswith((".json", ".txt", ".model")):
        raise UserError(f"There is no tokenizer at {name!r}. {WHAT_IS_ACCEPTED}")
    repository = hub.open_repository(name)
    if (vocabulary := next(filter(repository.find, _MODEL_FILES), None)) is None:
        raise UserError(f"{name} holds no tokenizer. {WHAT_IS_ACCEPTED}")
    config = {} if (path := repository.find(CONFIG)) is None else _read_json(path)
    if vocabulary == "vocab.json":
        repository.find("merges.txt")
    if vocabulary == TOKENIZER_JSON and (
        original := sentencepiece_files.original_of(repository.folder / vocabulary, config)
    ):
        repository.find(original)
    if vocabulary != TOKENIZER_JSON and not config.get("tokenizer_class"):
        repository.find(_MODEL_CONFIG, required=vocabulary == "vocab.json")
    decides_ids = {
        "special_tokens_map.json": not config.get("eos_token"),
        "added_tokens.json": vocabulary != TOKENIZER_JSON and "added_tokens_decoder" not in config,
    }
    templates = [file for file in repository.files or () if fnmatchcase(file, _NAMED_TEMPLATES)]
    for file in (*_COMPANIONS, *templates):
        repository.find(file, required=decides_ids.get(file, False))
    return repository.folder


def _is_file(path: Path) -> bool:
    return is_there(path) and path.is_file()


def _settings_for(vocabulary: Path) -> TokenizerSettings:
    settings = _read_settings(vocabulary.parent)
    if vocabulary.name not in ("vocab.json", *sentencepiece_files.NAMES):
        return settings
    named, path = settings.config.get("tokenizer_class"), vocabulary.with_name(_MODEL_CONFIG)
    model = _read_json(path) if not named and _is_file(path) else {}
    if vocabulary.name != "vocab.json":
        kind = sentencepiece_files.class_name(vocabulary.parent, settings.config, model)
        return replace(settings, piece_class=kind)
    name = bpe_classes.class_name(named or model.get("tokenizer_class"), model.get("model_type"))
    tokens = bpe_classes.CLASSES.get(name, bpe_classes.BpeClass()).tokens | settings.named_tokens
    return replace(settings, bpe_class=name, named_tokens=tokens, eos_token=tokens.get("eos_token"))


def _read_settings(folder: Path) -> TokenizerSettings:
    config, special, added = (
        _read_json(folder / name) if _is_file(folder / name) else {}
        for name in (CONFIG, "special_tokens_map.json", "added_tokens.json")
    )
    if config.pop("auto_map", None):  # It names Python files, which do not travel with the tokenizer.
        config.pop("tokenizer_class", None)
    try:
        eos = config.get("eos_token") or special.get("eos_token")
        added_tokens = {int(number): {"content": token} for token, number in added.items()}
        for number, token in (config.get("added_tokens_decoder") or {}).items():
            added_tokens[int(number)] = {**token, "content": token["content"]}
        eos_token = eos if eos is None or isinstance(eos, str) else str(eos["content"])
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise UserError(f"The special or added tokens in {folder / CONFIG} are malformed.") from error
    companions = {name: read_text(folder / name).encode() for name in _COMPANIONS if _is_file(folder / name)}
    named_tokens = {
        name: text
        for name, token in (*special.items(), *config.items())
        if name.endswith("_token")
        and isinstance(text := token.get("content") if isinstance(token, dict) else token, str)
    }
    settings = TokenizerSettings(config, companions, eos_token, added_tokens, named_tokens)
    if more := {path.stem: read_text(path) for path in sorted(folder.glob(_NAMED_TEMPLATES))}:
        return settings._with_templates(settings.chat_templates | more)
    return settings


def _read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(read_text(path))
    except json.JSONDecodeError as error:
        raise UserError(f"{path}, line {error.lineno}: broken JSON ({error.msg}).") from error
    if not isinstance(content, dict):
        raise UserError(f"{path} is not part of a tokenizer. {WHAT_IS_ACCEPTED}")
    return content


def _read_bpe(path: Path, vocab: dict[str, Any], settings: TokenizerSettings) -> tokenizers.Tokenizer:
    """Not by `BPE.from_file`, which refuses a byte order mark, and a blank line or trailing space in the merges."""
    if not vocab or not all(isinstance(number, int) for number in vocab.values()):
        raise UserError(f"{path} is neither a tokenizer.json nor a vocabulary. {WHAT_IS_ACCEPTED}")
    if (merges_path := next(filter(Path.is_file, merges_beside(path)), None)) is None:
        raise UserError(f"{path} needs its merges.txt in the same folder.")
    merges = []
    for number, line in enumerate(read_text(merges_path).split("\n"), 1):
        if (pair := line.split()) and not line.startswith("#version"):
            if len(pair) != 2:
                raise UserError(f"{merges_path}, line {number}: a merge is two tokens, not {len(pair)}.")
            merges.append((pair[0], pair[1]))
    if "Ġ" not in vocab:  # The byte-level spelling of a space.
        raise UserError(f"{path} is not a byte-level BPE like GPT-2's. Give its tokenizer.json instead.")
    # Apart from single bytes, special tokens and a few fillers, every token comes from a merge.
    unmade = vocab.keys() - {left + right for left, right in merges}
    if sum(len(token) > 1 and token[0] not in "<[" for token in unmade) > len(vocab) / 100:
        raise UserError(f"{merges_path} is cut off, or is not that of {path.name}. Copy both files again.")
    if (kind := bpe_classes.CLASSES.get(settings.bpe_class)) is None:
        raise UserError(
            f"{path} is for {settings.bpe_class}Tokenizer, and only a tokenizer.json says how that cuts text. Load "
            "it with transformers' AutoTokenizer and save it again, which writes one."
        )
    add_prefix_space = bool(settings.config.get("add_prefix_space"))
    backend = byte_level(models.BPE(vocab, merges), add_prefix_space)
    kind.adapt(backend, settings.named_tokens, add_prefix_space)
    extra = settings.config.get("additional_special_tokens") or settings.config.get("extra_special_tokens")
    usual = [] if "eos_token" in kind.tokens else [END_OF_TEXT]
    special = [*usual, *settings.named_tokens.values(), *(extra if isinstance(extra, list) else ())]
    # Those that the settings describe are added later, with their flags.
    known = {token: vocab[token] for token in special if isinstance(token, str) and token in vocab}
    described = {number for number, token in settings.added_tokens.items() if "special" in token}
    backend.add_special_tokens([token for token, number in known.items() if number not in described])
    return backend


def _read_wordpiece(path: Path, settings: TokenizerSettings) -> tokenizers.Tokenizer:
    vocab = {line.strip(" \t"): number for number, line in enumerate(read_text(path).rstrip().split("\n"))}
    if "[UNK]" not in vocab:
        raise UserError(f"{path} is not a WordPiece vocabulary: it has no [UNK] line. {WHAT_IS_ACCEPTED}")
    uncased = not any(token.isalpha() and token != token.lower() for token in vocab)
    backend = tokenizers.Tokenizer(models.WordPiece(vocab, unk_token="[UNK]"))
    backend.normalizer = normalizers.BertNormalizer(
        lowercase=settings.config.get("do_lower_case", uncased),
        strip_accents=settings.config.get("strip_accents"),
        handle_chinese_chars=settings.config.get("tokenize_chinese_chars") is not False,
    )
    backend.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    backend.decoder = decoders.WordPiece()
    special = ("[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]")
    backend.add_special_tokens([name for name in special if name in vocab])
    return backend
