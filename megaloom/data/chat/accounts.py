"""What became of a source's records, and how the user is told."""

from dataclasses import dataclass, field

from megaloom.core.errors import UserError
from megaloom.data.chat.packing import PackedConversations
from megaloom.data.chat.readers import Example
from megaloom.data.ingest.formats import listed
from megaloom.data.notices import say

_NAMES_KEPT = 20


@dataclass
class Account:
    """Of the records for one purpose. It fits JSON, so that a cache can keep it."""

    group: int
    """This many of a record's sequences must fit one sample."""
    kept: int = 0
    divided: int = 0
    answer_tokens: int = 0
    too_long: int = 0
    longest: int = 0
    longest_place: str = ""
    remarks: dict[str, tuple[int, str, list[str]]] = field(default_factory=dict)
    """How often each was made, where first, and about what."""
    flaws: dict[str, tuple[int, str]] = field(default_factory=dict)
    """How many records were left out for each, and where the first is."""

    @property
    def total(self) -> int:
        return self.kept + self.too_long + sum(count for count, _ in self.flaws.values())

    def admits(self, example: Example, place: str, seq_length: int) -> bool:
        """Count a record, and say whether it is kept."""
        for remark, names in example.remarks.items():
            count, first, earlier = self.remarks.get(remark, (0, place, []))
            self.remarks[remark] = count + 1, first, sorted({*earlier, *names})[:_NAMES_KEPT]
        if example.flaw:
            count, first = self.flaws.get(example.flaw, (0, place))
            self.flaws[example.flaw] = count + 1, first
            return False
        lengths, group = [len(sequence.ids) for sequence in example.sequences], self.group
        length = max(sum(lengths[i : i + group]) for i in range(0, len(lengths), group))
        if length > self.longest:
            self.longest, self.longest_place = length, place
        if length > seq_length:
            self.too_long += 1  # Cutting it would teach answers that never end, or answers to no question.
            return False
        self.kept += 1
        self.divided += len(lengths) > group
        # Nothing predicts a first token.
        self.answer_tokens += sum(sequence.is_answer.count(1, 1) for sequence in example.sequences)
        return True

    def check(self, which: str, seq_length: int, may_lose: float) -> None:
        """Refuse if no record is kept, or if more than that share is lost."""
        if self.kept and self.total - self.kept <= may_lose * self.total:
            return
        causes = [
            f"{self._some(count, which)} {flaw} (first in {first}). Mend or remove them."
            for flaw, (count, first) in self.flaws.items()
        ]
        causes += [f"{self._excess(which, seq_length)}. Raise it. {self._longest()}"] * bool(self.too_long)
        raise UserError("Most of the data would be left out. " * bool(self.kept) + " ".join(causes))

    def report(self, which: str, packed: PackedConversations, seq_length: int) -> None:
        tokens, samples = packed.tokens, len(packed)
        if self.kept:
            say(
                f"{self.kept:,} {which} fill {tokens / samples / seq_length:.0%} of {samples:,} "
                f"samples. {self.answer_tokens:,} of their {tokens:,} tokens are in the loss."
            )
        if self.too_long:
            say(f"warning: {self._excess(which, seq_length)}, and are left out. {self._longest()}")
        for flaw, (count, first) in self.flaws.items():
            say(f"warning: {self._some(count, which)} {flaw}, and are left out (first in {first}).")
        for remark, (count, first, names) in self.remarks.items():
            about = f": {listed(names)}" if names else ""
            say(f"warning: in {count:,} of the {which}, {remark}{about} (first in {first}).")
        if self.divided:
            say(
                f"note: the chat template rewrites earlier turns, so {self.divided:,} became several sequences."
            )

    def _some(self, count: int, which: str) -> str:
        return f"{count:,} of {self.total:,} {which}"

    def _excess(self, which: str, seq_length: int) -> str:
        return f"{self._some(self.too_long, which)} are longer than data.seq_length={seq_length}"

    def _longest(self) -> str:
        counted = ", with the prompt before each answer" * (self.group > 1)
        return f"The longest has {self.longest:,} tokens{counted} ({self.longest_place})."
