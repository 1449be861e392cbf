"""From a name or a path to a tokenizer."""

from megaloom.core.stores.cache import local_tokenizer
from megaloom.core.stores.path import Place
from megaloom.data.tokenizers import files
from megaloom.data.tokenizers.files import TokenizerSettings
from megaloom.data.tokenizers.framing import frame_of, set_frame
from megaloom.data.tokenizers.sentencepiece_tokenizer import SentencePieceTokenizer
from megaloom.data.tokenizers.tokenizer import ByteTokenizer, LibraryTokenizer, Tokenizer


def load_tokenizer(spec: str | Place, *, chat_template: str | None = None) -> Tokenizer:
    """Load "bytes", a Hugging Face name or folder, a tokenizer.json, a vocab file or a .model.

    `chat_template` is as in the `data` section, and takes the place of the tokenizer's own.
    """
    # Text that spells the end token is still only bytes.
    as_bytes = None, TokenizerSettings({"split_special_tokens": True})
    path, settings = as_bytes if spec == "bytes" else files.locate(local_tokenizer(spec))
    if chat_template is not None:
        settings = settings.with_chat_template(chat_template)
    if path is None:
        return ByteTokenizer(files.byte_backend(), settings)
    if path.suffix.lower() not in (".json", ".txt"):
        return SentencePieceTokenizer(path, settings)
    backend = files.read_backend(path, settings)
    tokenizer = LibraryTokenizer(backend, settings)
    if path.name == "vocab.json":
        set_frame(backend, tokenizer._asked_frame(frame_of(backend)))
    return tokenizer
