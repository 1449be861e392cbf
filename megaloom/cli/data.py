"""megaloom data"""

import argparse
from contextlib import closing, suppress
from pathlib import Path
from typing import TYPE_CHECKING

from megaloom.cli.common import (
    Commands,
    add_command,
    count,
    load_config,
    print_as_it_comes,
    tidy_on_termination,
)
from megaloom.core.errors import UserError
from megaloom.core.paths import local_path

if TYPE_CHECKING:
    from megaloom.data.ingest.documents import Documents
    from megaloom.data.tokenizers.tokenizer import Tokenizer


def add_commands(commands: Commands) -> None:
    summary = "Prepare and look at training data."
    group = commands.add_parser("data", help=summary, description=summary)
    subcommands = group.add_subparsers(required=True, metavar="COMMAND")

    parser = add_command(subcommands, "preprocess", _preprocess)
    add = parser.add_argument
    add("--tokenizer", required=True, help='a Hugging Face name or folder, a tokenizer file, or "bytes"')
    add("--output", required=True, metavar="PREFIX", help="writes or replaces PREFIX.bin and PREFIX.idx")
    add("--split-sentences", action="store_true", help="store each sentence as a sequence of its own")
    add(
        "--no-bos",
        action="store_true",
        help="leave out the begin token that the tokenizer puts before a text",
    )
    add("--workers", type=count, metavar="N", help="processes that tokenise (default: one for each core)")
    add(
        "--part",
        type=_part,
        metavar="K/N",
        help="for job K of an array of N, from 0: tokenise its share of the files into PREFIX.partKofN",
    )
    add = parser.add_mutually_exclusive_group().add_argument
    add(
        "--eod-token", metavar="TOKEN", help="the token or id that ends a document (default: the tokenizer's)"
    )
    add("--no-eod", action="store_true", help="add no token at the end of a document")
    _add_input_arguments(parser)

    parser = add_command(subcommands, "train-tokenizer", _train_tokenizer)
    add = parser.add_argument
    add("--output", required=True, type=Path, metavar="FOLDER", help="a new or empty folder")
    add("--vocab-size", type=count, default=32768, metavar="N", help="with the end token (default: 32768)")
    _add_input_arguments(parser)

    inspect, merge = add_command(subcommands, "inspect", _inspect), add_command(subcommands, "merge", _merge)
    for parser in (inspect, merge):
        parser.add_argument("corpora", nargs="+", metavar="PREFIX", help="a .bin/.idx pair")
    merge.add_argument("--output", required=True, metavar="PREFIX", help="the pair to write")

    parser = add_command(subcommands, "show", _show)
    add = parser.add_argument
    add(
        "config", nargs="?", metavar="CONFIG", help="a YAML file (default: the demo); --section.key overrides"
    )
    add("--step", required=True, type=count, metavar="N", help="counted from 1")
    add("--json", action="store_true", help="print a JSON line for each sample, with tokens and labels")
    parser.set_defaults(overrides=[])


def _add_input_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("input").add_argument
    add(
        "inputs",
        nargs="+",
        metavar="INPUT",
        help="JSONL, JSON, text or Parquet: files, folders, globs or URLs",
    )
    add("--key", action="append", help="the JSON key or Parquet column with the text (default: text)")
    add("--format", choices=["auto", "json", "text", "parquet"], default="auto", help="(default: auto)")
    units = ["file", "paragraph", "line"]
    add("--text-unit", choices=units, default="file", help="one document of plain text (default: file)")
    add(
        "--skip-bad", action="store_true", help="count and leave out what cannot be read, instead of stopping"
    )
    add("--max-document-mb", type=_size, default=256, metavar="MB", help="refuse larger ones (default: 256)")


def _preprocess(args: argparse.Namespace) -> None:
    """Tokenise text into a .bin/.idx corpus."""
    from megaloom.data.corpus.parts import note_share, part_prefix
    from megaloom.data.corpus.reader import Corpus
    from megaloom.data.ingest import reports
    from megaloom.data.ingest.preprocess import preprocess
    from megaloom.data.ingest.resumable import Resumable
    from megaloom.data.text_encoding import printable
    from megaloom.data.tokenizers.load import load_tokenizer

    documents = _documents(args, args.part)
    if args.part is not None:
        args.output = part_prefix(args.output, *args.part)
    tokenizer = load_tokenizer(args.tokenizer)
    eod = None if args.no_eod else _eod(args, tokenizer)
    begin = () if args.no_bos else tokenizer.begin
    options = {"split_sentences": args.split_sentences, "workers": args.workers}
    if documents.can_be_read_again:
        options["resumable"] = Resumable(
            documents, (tokenizer._saved_files(), eod, begin, args.split_sentences)
        )
    with tidy_on_termination(), closing(reports.with_progress(documents)) as texts:
        preprocess(texts, tokenizer, args.output, eod=eod, begin=begin, **options)
    if args.part is not None:
        note_share(args.output, documents.share)
    corpus = Corpus(args.output)
    omissions = reports.describe_omissions(documents, corpus.num_documents)
    print(f"Wrote {reports.describe_size(corpus)}.", *omissions, sep="\n")
    if begin:
        print(
            f"Each document begins with {printable(tokenizer.decode(begin))}, as the tokenizer's texts do. For a run "
            "that began on documents without it, pass --no-bos."
        )


def _train_tokenizer(args: argparse.Namespace) -> None:
    """Train a byte-level BPE tokenizer."""
    from megaloom.data.ingest import reports
    from megaloom.data.tokenizers.tokenizer import train_bpe

    args.output = local_path(args.output, "--output")
    # A corpus or a model made with a tokenizer is useless without it, so none is ever replaced.
    if args.output.exists() and (not args.output.is_dir() or any(args.output.iterdir())):
        raise UserError(f"--output {args.output} exists and is not an empty folder. Choose another name.")
    documents = _documents(args)
    with closing(reports.with_progress(documents)) as texts:
        tokenizer = train_bpe(texts, args.vocab_size)
    tokenizer.save(args.output)
    print(f"Wrote {args.output}: {tokenizer.vocab_size:,} tokens, and id {tokenizer.eod} ends a document.")
    if tokenizer.vocab_size < args.vocab_size:
        print(f"There is too little text for {args.vocab_size:,}.")
    for line in reports.describe_omissions(documents, documents.count):
        print(line)


def _inspect(args: argparse.Namespace) -> None:
    """Check a corpus and print its size."""
    from megaloom.data.corpus.reader import Corpus
    from megaloom.data.ingest.reports import describe_corpus

    print("\n\n".join("\n".join(describe_corpus(Corpus(name))) for name in args.corpora))


def _merge(args: argparse.Namespace) -> None:
    """Join corpora made with the same tokenizer."""
    from megaloom.data.corpus.parts import check_parts
    from megaloom.data.corpus.reader import Corpus
    from megaloom.data.corpus.writer import merge_corpora
    from megaloom.data.ingest.reports import describe_size

    check_parts(args.corpora)
    with tidy_on_termination():
        merge_corpora(args.corpora, args.output)
    print(f"Wrote {describe_size(Corpus(args.output))}.")


def _show(args: argparse.Namespace) -> None:
    """Print the samples that a run trains on at one step."""
    from megaloom.tools.show_data import show_step

    for text in show_step(load_config(args.config, args.overrides), args.step, as_json=args.json):
        print_as_it_comes([text])


def _documents(args: argparse.Namespace, part: tuple[int, int] | None = None) -> "Documents":
    from megaloom.data.ingest.documents import Documents, Part
    from megaloom.data.ingest.formats import ReadOptions

    key, *other_keys = args.key or ["text"]
    if other_keys:
        raise UserError("A corpus holds the text of one --key. Run the command once for each key.")
    limit = round(args.max_document_mb * 10**6)
    options = ReadOptions(key, args.format, args.text_unit, limit, args.skip_bad)
    return Documents(args.inputs, options, None if part is None else Part(*part))


def _eod(args: argparse.Namespace, tokenizer: "Tokenizer") -> int:
    name = args.eod_token
    if name is None:
        if tokenizer.eod is None:
            raise UserError(f"{args.tokenizer} has no end-of-document token. Pass --eod-token or --no-eod.")
        return tokenizer.eod
    eod = int(name) if name.isdecimal() else tokenizer.token_id(name)
    if eod is None or eod >= tokenizer.vocab_size:
        raise UserError(
            f"--eod-token {name} is no token of {args.tokenizer}, nor an id below {tokenizer.vocab_size}."
        )
    return eod


def _part(text: str) -> tuple[int, int]:
    number, _, jobs = text.partition("/")
    if not (number.isdecimal() and jobs.isdecimal() and int(number) < int(jobs)):
        raise argparse.ArgumentTypeError(f"{text!r} is not K/N with K from 0 to N - 1, such as 0/16")
    return int(number), int(jobs)


def _size(text: str) -> float:
    with suppress(ValueError):
        if 0 < float(text) < 1e9:
            return float(text)
    raise argparse.ArgumentTypeError(f"{text!r} is not a size between 0 and 1e9 MB")
