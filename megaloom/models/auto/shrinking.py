"""A narrow copy of any model's config. It keeps every layer, so all that is said by layer stays true.

Keys are told apart by how they are spelled, which transformers' models have largely in common.
"""

import json
import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import lru_cache
from typing import Any, NamedTuple

from megaloom.models.auto.blueprint import Blueprint, as_json
from megaloom.models.huggingface.folder import Folder

VOCABULARY = 251  # A prime, so that every tensor-parallel size has to pad it.
TEXT_IDS = range(32, 200)
"""Ids that stand for nothing special."""
WINDOW = 8

_HIDDEN = re.compile(r"hidden_size|d_model|n_embd|emb_dim|embed_dim")
_KV_HEADS = re.compile(r".*(key_value_heads|kv_heads|kv_n_heads|key_heads|query_groups)")
_HEADS = re.compile(r"(?!.*(per_|ngram|d_head|dim_head)).*heads?|.*heads_per_layer")
_HEAD_SIZE = re.compile(r".*(head_?dim|head_size|d_head|dim_head|kv_channels)")
_EXPERTS = re.compile(r"(moe_)?(n|num)_(local_|routed_)?experts|zero_expert_num")
_TOP_K = re.compile(r".*(experts_per_tok(en)?|moe_top_?k|moe_k|top_k_experts|top_k)")
_GROUPS = re.compile(r".*(n_groups?|expert_groups?|topk_group|o_groups)")
_WINDOW = re.compile(
    r"(?!.*layers).*(window|chunk|local_attention|block_size|index_topk|budget|local_tokens).*"
)
_REACH = re.compile(r"(original_)?max_position_embeddings|floor_scale|.*n_floor")
_RANDOM = re.compile(r".*(dropout|pdrop|layerdrop|drop_path|jitter|noise).*")
_WIDTH = re.compile(
    r"(?!.*(patch|image|pos|vocab|merge|kernel|multiple|pool)).*(size|dim|rank|width|inner|ff|_d_).*"
)


class Splits(NamedTuple):
    """What the copy's sizes must allow."""

    tp: int = 1
    cp: int = 1
    """Where it splits heads."""
    experts: int = 1
    length: int = 0
    """The run's. A limit that its samples outgrow is outgrown in the copy too."""


@lru_cache
def shrunk(blueprint: Blueprint, splits: Splits = Splits()) -> Blueprint:  # noqa: B008
    config = blueprint.config()
    keys, text = config.to_dict(), config.get_text_config(decoder=True).to_dict()
    named = sorted({number for _, number in _named_ids(keys)})
    spare = iter(range(TEXT_IDS.stop, VOCABULARY))
    ids = {each: each if each < TEXT_IDS.start else next(spare, 0) for each in named}
    small = _merged(_Section(text, splits, ids).shrink(keys), json.loads(blueprint.when_shrunk))
    return replace(blueprint, text=json.dumps(as_json(small)))


@lru_cache
def renamed_ids(small: Blueprint) -> dict[int, int]:
    """For each special token of the processor's folder, the id that the same key has in the copy."""
    assert small.files is not None
    source = replace(small, text=json.dumps(Folder(small.files).config))
    old, new = (dict(_named_ids(each.config().to_dict())) for each in (source, small))
    return {old[key]: new[key] for key in old if key in new}


def with_top_k(keys: Mapping[str, Any], count: int) -> dict[str, Any]:
    nested = {name: with_top_k(value, count) for name, value in keys.items() if isinstance(value, dict)}
    own = {name: count for name, value in keys.items() if _TOP_K.fullmatch(name) and type(value) is int}
    return {**keys, **nested, **own} | ({"topk_group": keys["n_group"]} if "n_group" in keys else {})


class _Section:
    """A config or one within it, such as that of a vision tower."""

    def __init__(self, own: Mapping[str, Any], splits: Splits, ids: Mapping[int, int]) -> None:
        self._own, self._splits, self._ids = own, splits, ids
        self._hidden, self._heads = _first(own, _HIDDEN), _first(own, _HEADS, unless=_KV_HEADS)
        self._heads = own.get("num_attention_heads") or self._heads
        self.heads = 2 * max(splits.tp * splits.cp, 2)
        shares = [*_values_of(own, "partial_rotary_factor")]
        fewest = 6 if any(_values_of(own, "mrope_section")) else 2
        turns_pairs = (n for n in range(16, 257, 8) if all(_is_even(n * each, fewest) for each in shares))
        self.head_size = next(turns_pairs, 16)
        self.hidden = self.heads * self.head_size

    def shrink(self, keys: Mapping[str, Any]) -> dict[str, Any]:
        small = {name: self._value(str(name), value, keys) for name, value in keys.items()}
        for rotary in (name for name in keys if str(name).endswith("qk_rope_head_dim") and keys[name]):
            prefix, plain = rotary.removesuffix("qk_rope_head_dim"), rotary.replace("rope", "nope")
            for whole in (f"{prefix}qk_head_dim", f"{prefix}head_dim"):
                if keys.get(plain) and keys.get(whole) in [
                    keys[rotary] + each for each in _values_of(keys, plain)
                ]:
                    small[whole] = small[rotary] + small[plain]
        return small

    def _value(self, name: str, value: Any, beside: Mapping[str, Any]) -> Any:
        if isinstance(value, dict):
            is_own = _first(value, _HIDDEN) and value != self._own and "model_type" in value
            has_heads = _first(value, _HEADS)
            return (self._sibling(value) if is_own and has_heads else self).shrink(value)
        if isinstance(value, list):
            return self._list(name, value, beside)
        if isinstance(value, bool) or not isinstance(value, int | float):
            return value
        if _RANDOM.fullmatch(name):
            return type(value)(0)
        return self._size(name, value, beside) if isinstance(value, int) and value > 0 else value

    def _sibling(self, keys: Mapping[str, Any]) -> "_Section":
        other = _Section(keys, self._splits, self._ids)
        other.head_size, other.hidden = self.head_size, self.hidden  # Their outputs meet.
        return other

    def _list(self, name: str, values: list[Any], beside: Mapping[str, Any]) -> list[Any]:
        pairs = int(self.head_size * (beside.get("partial_rotary_factor") or 1)) // 2
        if name == "mrope_section":
            return [(pairs + index) // len(values) for index in range(len(values))]
        if name in ("long_factor", "short_factor"):
            return (values * pairs)[-pairs:]
        return [self._value(name, value, beside) for value in values]

    def _size(self, name: str, value: int, beside: Mapping[str, Any]) -> int:
        splits = self._splits
        if _is_id(name):
            return self._ids.get(value, value)
        if "vocab" in name:
            return value if name.startswith("type_") else VOCABULARY
        if _REACH.fullmatch(name):
            return WINDOW if value < splits.length else value
        if _WINDOW.fullmatch(name):
            return min(value, WINDOW)
        if _EXPERTS.fullmatch(name):
            return min(value, math.lcm(8, splits.experts)) if value % splits.experts == 0 else value
        if _TOP_K.fullmatch(name) or _GROUPS.fullmatch(name):
            return min(value, 1 if name == "topk_group" else 2)
        if _HEAD_SIZE.fullmatch(name):
            return self.head_size
        if _HEADS.fullmatch(name):
            return self._head_count(name, value, beside)
        if name == "mamba_d_ssm":
            return self.hidden
        if name == "rotary_dim":
            return self.head_size // 2
        if _WIDTH.fullmatch(name) or _HIDDEN.fullmatch(name):
            if self._hidden and value in (self._hidden, 2 * self._hidden):
                return value // self._hidden * self.hidden
            return 16 * max(splits.tp, 2) if value > 32 else value
        return value

    def _head_count(self, name: str, value: int, beside: Mapping[str, Any]) -> int:
        if name.startswith("index"):  # They choose keys, and with few of them the scores would tie.
            group = (self._heads or 1) // (beside.get("num_key_value_heads") or 1)
            return min(value, 2 if value <= group else 16)
        queries = beside.get(name.replace("key_value", "attention")) if "key_value" in name else None
        if _KV_HEADS.fullmatch(name) and value != (queries or self._heads):
            # Fewer than the ranks stay so, since their ranks then share them.
            return value if value < self.heads // 2 else self.heads // 2
        # The heads of a state space layer span its input, widened by a factor.
        factor = beside.get("mamba_expand" if "mamba" in name else "expand" * (name == "num_heads"))
        return self.heads * (factor if isinstance(factor, int) and not beside.get("mamba_d_ssm") else 1)


def _is_id(name: str) -> bool:
    return name.endswith(("_token_id", "_token_index", "_token_ids", "suppress_tokens"))


def _is_even(features: float, fewest: int) -> bool:
    return int(features) >= fewest and int(features) % 2 == 0


def _first(
    keys: Mapping[str, Any], pattern: re.Pattern[str], unless: re.Pattern[str] | None = None
) -> int | None:
    names = (
        name for name in keys if pattern.fullmatch(str(name)) and not (unless and unless.fullmatch(name))
    )
    return next((keys[name] for name in names if type(keys[name]) is int), None)


def _values_of(keys: Mapping[str, Any], wanted: str) -> Iterator[Any]:
    for name, value in keys.items():
        if isinstance(value, dict):
            yield from _values_of(value, wanted)
        elif name == wanted and value:
            yield value


def _named_ids(keys: Mapping[str, Any], path: str = "") -> Iterator[tuple[str, int]]:
    for name, value in keys.items():
        if isinstance(value, dict):
            yield from _named_ids(value, f"{path}{name}.")
        elif _is_id(str(name)):
            numbers = enumerate(value if isinstance(value, list) else [value])
            yield from ((f"{path}{name}.{place}", each) for place, each in numbers if type(each) is int)


def _merged(base: dict[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    nested = {key: _merged(base[key], new) for key, new in changes.items() if isinstance(base.get(key), dict)}
    return base | dict(changes) | nested
