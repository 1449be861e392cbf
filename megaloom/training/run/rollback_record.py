"""`rollbacks.jsonl`: what `train.rollback` has decided, a line for each time."""

from collections.abc import Iterable

from pydantic import BaseModel, NonNegativeInt, PositiveInt, ValidationError

from megaloom.core.errors import UserError


class RollbackRecord(BaseModel):
    step: PositiveInt
    """At which the divergence was recognised."""
    first_bad: PositiveInt
    reason: str
    attempt: PositiveInt
    """At this place."""
    to_step: NonNegativeInt
    """Of the checkpoint that was reloaded."""
    skip_first: PositiveInt
    skip_last: NonNegativeInt
    settled: NonNegativeInt
    """No later rollback passes over a step up to this one, since the checkpoints before it may be gone."""
    settings: str
    """A fingerprint of the config's keys that decide what is trained."""

    @property
    def skipped(self) -> range:
        return range(self.skip_first, self.skip_last + 1)

    @property
    def skip_data(self) -> str:
        """As `train.skip_data` would say it."""
        return f"{self.skip_first}-{self.skip_last}"


def read_records(lines: Iterable[str], source: object) -> list[RollbackRecord]:
    try:
        return [RollbackRecord.model_validate_json(line) for line in lines if line.strip()]
    except ValidationError:
        raise UserError(
            f"{source} is damaged. Remove it: a resume then takes the rollbacks that its checkpoint knows of."
        ) from None
