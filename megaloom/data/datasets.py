"""The data sets of a run, and how the `data` section becomes them."""

from bisect import bisect_left
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

from megaloom.core.errors import UserError
from megaloom.data.chat.order import ShuffledConversations
from megaloom.data.chat.sets import conversation_sets
from megaloom.data.config import DataConfig, DataPhase, chat_key
from megaloom.data.objectives import check_objective, sample_format_for
from megaloom.data.sampling.megatron_order import MegatronSamples, count_tokens
from megaloom.data.sampling.order import OrderedSamples, Source
from megaloom.data.sampling.samples import HeldOutSamples, SampleFormat
from megaloom.data.sampling.schedule import Phase, trained
from megaloom.data.sampling.stream_order import Member, StreamSamples
from megaloom.data.sources import Sources
from megaloom.data.texts.source import TextPart
from megaloom.data.texts.stream import HeldOutText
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
    batch_size: int = 1
    """The global one, after any ramp. Raw text has a lane for each place in it."""
    samples_after: Callable[[int], int] | None = None
    """How many samples the run has read after a step. By default, `batch_size` in each."""

    def build(self) -> Datasets:
        """Open and check the sources. It communicates and writes nothing, so every rank calls it."""
        config = self.config
        check_objective(self.objective, config)
        if chat_key(config):
            return self._conversations()
        if not config.paths and not config.texts:
            raise UserError(
                "data.paths is empty. Name a corpus made by `megaloom data preprocess`, or raw text in data.texts."
            )
        if config.order == "megatron" and not 0 <= self.seed < 2**32:
            raise UserError(f"seed={self.seed} must be from 0 to {2**32 - 1} for data.order=megatron.")
        vocabulary = Vocabulary(config, self.vocab_size, self.special_tokens)
        sample_format = sample_format_for(self.objective, config, vocabulary)
        sources = Sources(sample_format)
        opened = sources.open(config.paths, config.texts)
        parts = ([Member(one.name, one.label, part) for part in one.split(config.split)] for one in opened)
        train, valid, test = zip(*parts, strict=True)

        def held_out(members: Sequence[Member], own_paths: list[str], wanted: int) -> dict[str, Any]:
            own = [Member(one.name, one.label, one.part()) for one in sources.open_held_out(own_paths)]
            return self._held_out_sets(own or members, None if own else config.weights, wanted, sample_format)

        return Datasets(
            self._training_set(train, sample_format),
            valid=held_out(valid, config.valid_paths, self.valid_samples),
            test=held_out(test, config.test_paths, self.test_samples),
        )

    def _conversations(self) -> Datasets:
        names, train, valid, test = conversation_sets(self.config, self.vocab_size, self.processor)
        kept, phases = trained(self._phases(), len(train))
        is_fitted = self.config.fit_to_template is not False
        shuffled = ShuffledConversations(
            [train[i] for i in kept], [names[i] for i in kept], phases, self.seed, is_fitted=is_fitted
        )
        return Datasets(shuffled, valid=valid, test=test)

    def _phases(self) -> list[Phase]:
        phases = [Phase(self._end_of(phase), phase.weights) for phase in self.config.phases]
        return phases if phases and phases[-1].end is None else [*phases, Phase(None, self.config.weights)]

    def _end_of(self, phase: DataPhase) -> int | None:
        samples_after, step = self.samples_after or (lambda step: step * self.batch_size), phase.until_step
        if phase.until_tokens is not None:
            samples = -(-phase.until_tokens // self.config.seq_length)
            step = bisect_left(range(samples), samples, key=samples_after)
        return None if step is None else samples_after(step)

    def _training_set(self, members: Sequence[Member], sample_format: SampleFormat) -> OrderedSamples:
        config = self.config
        kept, phases = trained(self._phases(), len(members))
        members = [members[i] for i in kept]
        for _, _, part in members:
            if (tokens := self._count_tokens(part, sample_format)) < sample_format.width:
                name = part.text.name if isinstance(part, TextPart) else part.corpus.bin_path
                raise UserError(
                    f"{name} has {tokens} tokens for training under "
                    f"data.split={config.split}, and one sample of data.seq_length={config.seq_length} "
                    f"takes {sample_format.width}. Add text, or lower data.seq_length."
                )
        if config.order == "stream":
            return StreamSamples(members, phases, self.seed, sample_format, self.batch_size)

        wanted = config.order_samples or self.train_samples
        samples = self._megatron_samples(members, phases[0].weights, wanted, sample_format)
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
        self, members: Sequence[Member], weights: list[float] | None, wanted: int, sample_format: SampleFormat
    ) -> dict[str, Any]:
        if self.config.order == "stream":
            sets = ((name, _in_file_order(part, sample_format)) for name, _, part in members)
            return {name: samples for name, samples in sets if len(samples)}

        # Megatron evaluates on one blend of all sources.
        weighed, _ = trained([Phase(None, weights)], len(members))
        kept = [
            i for i in weighed if self._count_tokens(members[i].part, sample_format) >= sample_format.width
        ]
        if not kept:
            return {}
        shares = weights and [weights[i] for i in kept]
        samples = self._megatron_samples([members[i] for i in kept], shares, wanted, sample_format)
        return {members[0].name if len(members) == 1 else "blend": samples}

    def _megatron_samples(
        self,
        members: Sequence[Member],
        weights: Sequence[float] | None,
        wanted: int,
        sample_format: SampleFormat,
    ) -> MegatronSamples:
        sources = [part for _, _, part in members if isinstance(part, Source)]
        assert len(sources) == len(members), "raw text is refused under this order"
        return MegatronSamples(
            sources, weights, wanted, self.seed, sample_format, [name for name, _, _ in members]
        )

    def _count_tokens(self, part: Source | TextPart, sample_format: SampleFormat) -> int:
        if isinstance(part, TextPart):
            return part.tokens
        return count_tokens(part, self.config.order == "megatron" and sample_format.shuffles_sentences)


def _in_file_order(part: Source | TextPart, sample_format: SampleFormat) -> HeldOutText | HeldOutSamples:
    if isinstance(part, TextPart):
        return HeldOutText(part, sample_format)
    return HeldOutSamples(part.corpus, part.tokens, sample_format)
