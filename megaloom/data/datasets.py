"""The data sets of a run, and how the `data` section becomes them."""

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from itertools import accumulate, pairwise
from typing import Any

from megaloom.core.errors import UserError
from megaloom.data.chat.order import ShuffledConversations
from megaloom.data.chat.sets import conversation_sets
from megaloom.data.config import DataConfig, eod_options, split_shares
from megaloom.data.corpus.mock import MOCK, MOCK_SHARES, MockCorpus
from megaloom.data.corpus.reader import Corpus, source_names
from megaloom.data.objectives import check_objective, sample_format_for
from megaloom.data.sampling.megatron_order import MegatronSamples, count_tokens
from megaloom.data.sampling.order import OrderedSamples, Source
from megaloom.data.sampling.samples import HeldOutSamples, SampleFormat
from megaloom.data.sampling.stream_order import StreamSamples
from megaloom.data.tokenizers.vocabulary import Vocabulary


@dataclass
class Datasets:
    """Any map-style or iterable torch data sets.

    `valid` and `test` map a source's name to its data set. A lone data set is given the name "".
    """

    train: Any
    _: KW_ONLY
    valid: Any = field(default_factory=dict)
    test: Any = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.valid, self.test = _named(self.valid), _named(self.test)


def _named(datasets: Any) -> dict[str, Any]:
    if datasets is None:
        return {}
    return dict(datasets) if isinstance(datasets, dict) else {"": datasets}


@dataclass(frozen=True)
class DataRequest:
    """What a run asks of its data. Only the megatron order depends on the three counts."""

    config: DataConfig
    seed: int
    vocab_size: int
    train_samples: int
    valid_samples: int
    test_samples: int
    _: KW_ONLY
    objective: Mapping[str, Any] = field(default_factory=lambda: {"name": "next_token"})
    special_tokens: Sequence[str] = ()
    processor: Any = None
    """For a model that takes images: what turns them into tokens and tensors."""

    def build(self) -> Datasets:
        """Open and check the corpora. It communicates and writes nothing, so every rank calls it."""
        config = self.config
        check_objective(self.objective, config)
        if config.conversations:
            return self._conversations()
        if not config.paths:
            raise UserError("data.paths is empty. Name a corpus made by `megaloom data preprocess`.")
        if config.order == "megatron" and not 0 <= self.seed < 2**32:
            raise UserError(f"seed={self.seed} must be from 0 to {2**32 - 1} for data.order=megatron.")
        vocabulary = Vocabulary(config, self.vocab_size, self.special_tokens)
        sample_format = sample_format_for(self.objective, config, vocabulary)
        corpora = [_open_checked(path, sample_format) for path in config.paths]
        train, valid, test = map(list, zip(*map(self._split, corpora), strict=True))
        return Datasets(
            self._training_set(train, sample_format),
            valid=self._held_out_sets(valid, config.valid_paths, self.valid_samples, sample_format),
            test=self._held_out_sets(test, config.test_paths, self.test_samples, sample_format),
        )

    def _conversations(self) -> Datasets:
        train, valid, test = conversation_sets(self.config, self.vocab_size)
        shuffled = ShuffledConversations(train, self.seed, is_fitted=self.config.fit_to_template is not False)
        return Datasets(shuffled, valid=valid or None, test=test or None)

    def _split(self, corpus: Corpus) -> list[Source]:
        """Its parts for training, validation and test."""
        shares = MOCK_SHARES if isinstance(corpus, MockCorpus) else split_shares(self.config.split)
        return [Source(corpus, *bounds) for bounds in pairwise(accumulate(shares, initial=0.0))]

    def _training_set(self, sources: list[Source], sample_format: SampleFormat) -> OrderedSamples:
        config = self.config
        sources, weights = _select(sources, config.weights, [True] * len(sources))
        for source in sources:
            if (tokens := self._count_tokens(source, sample_format)) < sample_format.width:
                raise UserError(
                    f"{source.corpus.bin_path} has {tokens} tokens for training under "
                    f"data.split={config.split}, and one sample of data.seq_length={config.seq_length} "
                    f"takes {sample_format.width}. Add text, or lower data.seq_length."
                )
        if config.order == "stream":
            return StreamSamples(sources, weights, self.seed, sample_format)

        wanted = config.order_samples or self.train_samples
        samples = MegatronSamples(sources, weights, wanted, self.seed, sample_format)
        if config.order_samples and len(samples) < self.train_samples:
            raise UserError(
                f"The run needs {self.train_samples:,} samples, but data.order_samples={wanted} gives only "
                f"{len(samples):,}. Shorten the run, or raise that key, which draws another order."
            )
        if len(samples) < self.train_samples:
            raise UserError(
                f"The run needs {self.train_samples:,} samples, but data.order=megatron reads a blend "
                f"without weights only once, which gives {len(samples):,}. "
                "Set data.weights, or use data.order=stream."
            )
        return samples

    def _held_out_sets(
        self, sources: list[Source], own_paths: list[str], wanted: int, sample_format: SampleFormat
    ) -> dict[str, Any]:
        weights = self.config.weights
        if own_paths:
            sources, weights = [Source(_open_checked(path, sample_format)) for path in own_paths], None
        names = source_names(source.corpus for source in sources)
        if self.config.order == "stream":
            sets = (HeldOutSamples(source.corpus, source.tokens, sample_format) for source in sources)
            return {name: samples for name, samples in zip(names, sets, strict=True) if len(samples)}

        # Megatron evaluates on one blend of all sources.
        usable = [self._count_tokens(source, sample_format) >= sample_format.width for source in sources]
        sources, weights = _select(sources, weights, usable)
        if not sources:
            return {}
        name = names[0] if len(names) == 1 else "blend"
        return {name: MegatronSamples(sources, weights, wanted, self.seed, sample_format)}

    def _count_tokens(self, source: Source, sample_format: SampleFormat) -> int:
        return count_tokens(source, self.config.order == "megatron" and sample_format.shuffles_sentences)


def _select(
    sources: Sequence[Source], weights: Sequence[float] | None, usable: Sequence[bool]
) -> tuple[list[Source], list[float] | None]:
    """The usable sources that have a weight above 0, and their weights."""
    kept = [i for i in range(len(sources)) if usable[i] and (weights is None or weights[i] > 0)]
    return [sources[i] for i in kept], None if weights is None else [weights[i] for i in kept]


def _open_checked(path: str, sample_format: SampleFormat) -> Corpus:
    vocabulary, options = sample_format.vocabulary, eod_options(sample_format.config)
    if path == MOCK:
        size, eod = vocabulary.text_size, vocabulary.eod
        corpus: Corpus = MockCorpus(size, size - 1 if eod is None else eod)
    else:
        corpus = Corpus(path)
    vocabulary.check_ids(corpus.probe, corpus)
    # The probe has the file's first and last token, so it meets a separator however long documents are.
    if options and corpus.num_tokens and (eod := vocabulary.eod) not in corpus.probe:
        raise UserError(
            f"data.{options[0]} would do nothing: the documents of {corpus.bin_path} do not end with token "
            f"{eod}. Set data.eod_token to the id that ends them, or preprocess the text again with one."
        )
    return corpus
