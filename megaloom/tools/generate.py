"""Continues a text with a saved model."""

import sys
from collections.abc import Collection, Iterable, Iterator, Sequence

import torch

from megaloom.core.device.hardware import current_gpu, default_device, has_bf16
from megaloom.core.errors import UserError
from megaloom.data.chat.transcripts import ChatFormat
from megaloom.data.text_encoding import printable
from megaloom.data.tokenizers.load import load_tokenizer
from megaloom.data.tokenizers.tokenizer import Tokenizer
from megaloom.tools.predictor import load_predictor
from megaloom.training.config.checks import DTYPES
from megaloom.training.inference.generation import as_they_come
from megaloom.training.inference.passes import Passes
from megaloom.training.inference.sampling import Sampling
from megaloom.training.run.usage import end_tokens, prompt_prefix, usage_of
from megaloom.training.saved_models import SavedModel


def generate_tokens(
    predictor: Passes,
    prompt: Sequence[int],
    sampling: Sampling,
    stop_at: Collection[int] = (),
    vocab_size: int | None = None,
) -> Iterator[int]:
    """The tokens after `prompt`, up to but without one of `stop_at`. Ids from `vocab_size` on never come."""
    count = 0
    for _, token in as_they_come(predictor, [[*prompt]], sampling, lambda *_: False, vocab_size=vocab_size):
        if token in stop_at:
            return
        count += 1
        yield token
    if count < sampling.max_new_tokens:
        print(f"\nStopped: the model has {predictor.max_length} positions.", end="", file=sys.stderr)


def generate(
    saved: SavedModel,
    prompt: str,
    sampling: Sampling,
    *,
    tokenizer: str | None = None,
    device: str = "auto",
    precision: str = "auto",
    chat: bool = False,
) -> Iterator[str]:
    """The prompt and then its continuation, in pieces as they come, with control characters spelled out.

    With `chat`, the prompt is a user's message, and only the assistant's answer comes.
    """
    spec = tokenizer or saved.tokenizer()
    if spec is None:
        raise UserError(f"{saved.name} has no tokenizer. Name the one it was trained with: --tokenizer NAME.")
    vocabulary = load_tokenizer(spec)
    usage = usage_of(saved)
    ends = end_tokens(saved, usage, vocabulary)
    try:
        prompt.encode()
    except UnicodeEncodeError:
        raise UserError("--prompt is not valid UTF-8.") from None
    if chat:
        tokens, end_of_turn = _chat_prompt(prompt, vocabulary, spec, saved)
        ends += end_of_turn
    else:
        tokens = prompt_prefix(usage, vocabulary) + vocabulary.encode(prompt) or ends[:1]
    _check_prompt(tokens, saved)

    place = _choose_device(device)
    if precision == "auto":
        precision = "bf16" if place.type == "cuda" and has_bf16(place) else "fp32"
    predictor = load_predictor(saved, place, DTYPES[precision])
    if not predictor.can_use_cache():
        name = type(saved.provider).__name__
        print(f"note: {name} can't run a token at a time, so each takes a whole pass.", file=sys.stderr)
    if not chat:
        yield printable(prompt)
    new = generate_tokens(predictor, tokens, sampling, ends, vocabulary.vocab_size)
    yield from map(printable, _decode_as_they_come(vocabulary, tokens, new))


def _chat_prompt(
    question: str, tokenizer: Tokenizer, spec: str, saved: SavedModel
) -> tuple[list[int], list[int]]:
    """The ids after which the assistant answers, and those that end its turn."""
    if (processor := saved.provider._processor()) is not None and not saved.has_own_chat_template:
        tokenizer = load_tokenizer(spec, chat_template=processor.chat_template)
    if not tokenizer.chat_templates:
        raise UserError(
            f"--chat needs a chat template, and {spec} has none. Leave it out, or pass --tokenizer."
        )
    chat = ChatFormat(tokenizer, processor=processor)
    return chat.prompt(question), [] if chat.end_of_turn is None else [chat.end_of_turn]


def _check_prompt(tokens: list[int], saved: SavedModel) -> None:
    model = saved.provider
    assert model.vocab_size is not None and model.max_positions is not None
    if not tokens:
        raise UserError(
            "--prompt is empty, and the tokenizer has no end token to start from. Give some text."
        )
    if max(tokens) >= model.vocab_size:
        raise UserError(
            f"The prompt has the token id {max(tokens)}, but {saved.name} knows {model.vocab_size} tokens. "
            "Use the tokenizer that it was trained with."
        )
    if model.positions == "learned" and len(tokens) > model.max_positions:
        raise UserError(
            f"The prompt has {len(tokens)} tokens, but {saved.name} has {model.max_positions} positions. "
            "Shorten it."
        )


def _choose_device(name: str) -> torch.device:
    if name == "cuda" and default_device().type == "cpu":
        raise UserError("--device cuda, but torch sees no GPU here. Use auto or cpu.")
    on_gpu = name != "cpu" and default_device().type == "cuda"
    return current_gpu() if on_gpu else torch.device("cpu")


def _decode_as_they_come(tokenizer: Tokenizer, prompt: Sequence[int], new: Iterable[int]) -> Iterator[str]:
    # A token's text depends on what came before it, so all are decoded together.
    tokens, text = list(prompt), tokenizer.decode(prompt)
    shown = len(text)
    for token in new:
        tokens.append(token)
        text = tokenizer.decode(tokens)
        # A character may take several tokens, and decodes as U+FFFD until its last.
        if not text.endswith("\ufffd"):
            yield text[shown:]
            shown = len(text)
    yield text[shown:]
