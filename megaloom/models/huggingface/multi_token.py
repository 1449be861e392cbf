"""Rows for the blocks of multi-token prediction, which published files have beside transformers' own tensors."""

from collections.abc import Sequence
from typing import Any

from megaloom.models.huggingface.keys import Keys, unsupported
from megaloom.models.huggingface.names import LAYER, MTP, Tensors


def with_mtp(rows: Sequence[Tensors], moved_to: str, theirs: str = "model.layers.{layer}.") -> list[Tensors]:
    """The rows, and those of a layer again for the blocks whose names begin with `moved_to` and not `theirs`."""
    return [*rows, *(row.in_mtp(theirs, moved_to) for row in rows if row.ours.startswith(LAYER))]


def mixing_rows(token_norm: str, hidden_norm: str, mix: str, output_norm: str) -> list[Tensors]:
    """Given their names for what is around each block. Their matrix takes the token's half first."""
    return [
        Tensors(MTP + "token_norm", token_norm),
        Tensors(MTP + "hidden_norm", hidden_norm),
        Tensors(MTP + "mix", f"{mix}.weight", order=_halves_swapped, order_dim=1),
        Tensors(MTP + "output_norm", output_norm),
    ]


def depth_keys(*names: str, most: int | None = None) -> Keys:
    """The first of their names for `mtp_depth` is written."""

    def read(unread: dict[str, Any]) -> dict[str, Any]:
        depth = next(filter(None, [unread.pop(name, None) for name in names]), 0)
        if most is not None and depth not in range(most + 1):
            raise unsupported(names[0], depth, f"Its files have a place for {most}.")
        return {"mtp_depth": depth}

    return Keys(read, lambda model: {names[0]: model.mtp_depth})


def _halves_swapped(model: Any) -> list[int]:
    return [*range(model.hidden_size, 2 * model.hidden_size), *range(model.hidden_size)]
