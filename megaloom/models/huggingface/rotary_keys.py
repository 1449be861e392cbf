"""The row of a family's config table for rotary positions."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from megaloom.core.errors import UserError, either
from megaloom.models.architecture import Architecture
from megaloom.models.huggingface.keys import unsupported
from megaloom.models.rope_scaling import OPTIONS

_ORIGINAL = "original_max_position_embeddings"


def _their_name(option: str) -> str:
    return _ORIGINAL if option == "original_max_positions" else option


@dataclass(frozen=True, kw_only=True)
class RotaryKeys:
    """RoPE's keys: `rope_parameters`, or before transformers 5 `rope_theta` and `rope_scaling`."""

    default_theta: float = 10000.0
    default_fraction: float | None = None
    """For a family that can turn a part of each head."""
    default_scaling: Mapping[str, Any] | None = None
    ignored_keys: Sequence[str] = ()

    def read(self, unread: dict[str, Any]) -> dict[str, Any]:
        section = "rope_scaling" if unread.get("rope_scaling") else "rope_parameters"
        sections = {name: unread.pop(name, None) for name in ("rope_scaling", "rope_parameters")}
        given = sections[section] or dict(self.default_scaling or {})
        if not isinstance(given, dict):
            raise unsupported(section, given)
        beside = {name: unread.pop(name, None) for name in ("rope_theta", "partial_rotary_factor")}
        rope = {name: value for name, value in (beside | given).items() if value is not None}

        fields = {"rope_theta": rope.pop("rope_theta", self.default_theta), "rope_scaling": None}
        fraction = rope.pop("partial_rotary_factor", self.default_fraction or 1)
        if self.default_fraction is not None:
            fields["rotary_fraction"] = fraction
        elif fraction != 1:
            raise unsupported("partial_rotary_factor", fraction)
        kind = rope.pop("rope_type", rope.pop("type", "default"))
        if kind not in ("default", *OPTIONS):
            raise unsupported(f"{section}.rope_type", kind, f"It has {either(['default', *OPTIONS])}.")
        if kind != "default":
            fields["rope_scaling"] = scaling = {"type": kind}
            for ours in ("factor", *OPTIONS[kind]):
                if (theirs := _their_name(ours)) in rope:
                    scaling[ours] = rope.pop(theirs)
                elif kind != "yarn" or ours == "factor":
                    raise UserError(f"{section} of type {kind} lacks {theirs}.")
        for name, value in rope.items():
            if name not in ("factor", _ORIGINAL, *self.ignored_keys):  # Idle under the other types.
                raise unsupported(f"{section}.{name}", value)
        return fields

    def write(self, model: Architecture) -> dict[str, Any]:
        # The older spelling, which every version of transformers reads.
        written: dict[str, Any] | None = {"rope_type": "default"} if self.default_scaling else None
        if (scaling := model.rope_scaling) is not None:
            values = {
                _their_name(ours): getattr(scaling, ours) for ours in ("factor", *OPTIONS[scaling.type])
            }
            # Null and 0 mean the same as no key, but not to every reader.
            written = {"rope_type": scaling.type} | {
                key: value for key, value in values.items() if value or value is False
            }
            if scaling.type == "yarn":
                written["type"] = "yarn"  # The code in DeepSeek's and Kimi's folders reads this one.
        fraction = {} if self.default_fraction is None else {"partial_rotary_factor": model.rotary_fraction}
        return {"rope_theta": model.rope_theta, "rope_scaling": written, **fraction}
