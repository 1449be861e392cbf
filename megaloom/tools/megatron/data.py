"""Megatron's data and tokenizer flags as config keys."""

import json
import re
from argparse import Namespace
from pathlib import Path

from megaloom.core.errors import UserError
from megaloom.data.text_encoding import printable, read_text
from megaloom.data.tokenizers.files import END_OF_TEXT, merges_beside
from megaloom.models.families.bert import BertProvider
from megaloom.training.megatron.model import Script
from megaloom.training.megatron.model_flags import Keys

_TIKTOKEN_SIZE, _TIKTOKEN_END = 2**17, 2


def data_keys(script: Script, args: Namespace) -> Keys:
    if not (args.seq_length or args.encoder_seq_length):
        raise UserError("--seq-length is missing.")
    order = "megatron" if script == "gpt" else "stream"
    return {"data.order": order} | _sources(args) | _tokenizer(script, args)


def _sources(args: Namespace) -> Keys:
    origins = ("mock-data", "data-path", "data-args-path", "train-data-path")
    given = [f"--{name}" for name in origins if getattr(args, name.replace("-", "_"))]
    if len(given) != 1:
        raise UserError(
            f"Name the data with one of --{', --'.join(origins)}, not with {' and '.join(given) or 'none'}."
        )
    if args.train_data_path:
        return _whole_files(args)
    if args.valid_data_path or args.test_data_path:
        raise UserError(f"--valid-data-path and --test-data-path go with --train-data-path, not {given[0]}.")
    if args.mock_data:
        return {"data.paths": ["<mock>"], "data.split": "1,1,1"}
    paths, weights = _blend(args.data_path or read_text(Path(args.data_args_path)).split())
    # A script that quotes the shares inside a quoted string hands us the inner quotes.
    split = ",".join(re.findall(r"[0-9.]+", args.split)) or args.split
    return {"data.paths": paths, "data.weights": weights, "data.split": split}


def _whole_files(args: Namespace) -> Keys:
    paths, weights = _blend(args.train_data_path)
    keys = {"data.paths": paths, "data.weights": weights if len(paths) > 1 else None, "data.split": "100,0,0"}
    for split in ("valid", "test"):
        paths, weights = _blend(getattr(args, f"{split}_data_path") or [])
        if weights and len(paths) > 1:
            raise UserError(f"--{split}-data-path has weights, which only training data takes. Remove them.")
        keys[f"data.{split}_paths"] = paths
    return keys


def _blend(words: list[str]) -> tuple[list[str], list[float] | None]:
    words = [word.strip() for word in words]
    if len(words) % 2:
        return words, None
    try:
        return words[1::2], [float(word) for word in words[::2]]
    except ValueError:
        return words, None


def _tokenizer(script: Script, args: Namespace) -> Keys:
    """The data is already tokenised, so a run needs only the vocabulary's size and its special ids."""
    kind = args.tokenizer_type or ("GPT2BPETokenizer" if script == "gpt" else "BertWordPieceLowerCase")

    def needed(name: str) -> str:
        if not (value := getattr(args, name.replace("-", "_"))):
            raise UserError(f"--tokenizer-type {kind} needs --{name}.")
        return value

    if kind == "NullTokenizer":
        size, end = int(needed("vocab-size")), args.null_tokenizer_eod_id
        size += args.release is not None and args.release < 18  # Its end token came on top.
        special = {"gpt": 0, "bert": len(BertProvider().special_tokens()), "t5": args.vocab_extra_ids}[script]
        return {"model.vocab_size": size + special, "data.eod_token": size - 1 if end is None else end}
    if kind == "TikTokenizer":
        return {"model.vocab_size": args.vocab_size or _TIKTOKEN_SIZE, "data.eod_token": _TIKTOKEN_END}
    if kind == "GPT2BPETokenizer":
        vocabulary, merges = Path(needed("vocab-file")), Path(needed("merge-file"))
        if not _lie_together(vocabulary, merges):
            return _gpt2_sizes(vocabulary)
    has_vocabulary_file = kind.startswith(("GPT2", "Bert"))
    return {"data.tokenizer": needed("vocab-file" if has_vocabulary_file else "tokenizer-model")}


def _lie_together(vocabulary: Path, merges: Path) -> bool:
    """Whether `data.tokenizer`, given the first, finds the second."""
    return merges.resolve() in [path.resolve() for path in merges_beside(vocabulary)]


def _gpt2_sizes(path: Path) -> Keys:
    try:
        vocabulary = json.loads(read_text(path))
        return {"model.vocab_size": len(vocabulary), "data.eod_token": vocabulary[END_OF_TEXT]}
    except (ValueError, TypeError, KeyError):
        raise UserError(
            f"--vocab-file {printable(path)} must be GPT-2's kind: a JSON object of ids, with {END_OF_TEXT}."
        ) from None
