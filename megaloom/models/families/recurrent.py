"""The fields of the families that have recurrent layers."""

from typing import Any

from pydantic import PositiveInt

from megaloom.models.layer_config import RecurrenceConfig
from megaloom.models.provider import ModelProvider


class RecurrentFields(ModelProvider):
    recurrent_heads: PositiveInt = 32
    recurrent_value_size: PositiveInt = 128
    """Of each head."""
    recurrent_key_heads: PositiveInt = 16
    """Each serves an equal share of the heads. Mamba-2 calls them groups."""
    recurrent_key_size: PositiveInt = 128
    """Of keys and queries. Mamba-2 calls it the state's size."""
    conv_size: PositiveInt = 4
    """The tokens that the convolution before the recurrence sees."""

    def recurrence(self, kind: Any, **options: Any) -> RecurrenceConfig:
        heads = (
            self.recurrent_heads,
            self.recurrent_value_size,
            self.recurrent_key_heads,
            self.recurrent_key_size,
        )
        return RecurrenceConfig(kind, *heads, self.conv_size, **options)

    def shrink(self, changes: dict[str, Any]) -> dict[str, Any]:
        if heads := changes.get("num_heads"):
            group = min(self.recurrent_heads // self.recurrent_key_heads, 2)
            sizes = {"recurrent_key_size": 8, "recurrent_value_size": 8}
            changes = changes | sizes | {"recurrent_key_heads": heads, "recurrent_heads": heads * group}
        return super().shrink(changes)
