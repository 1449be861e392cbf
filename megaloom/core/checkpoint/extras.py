"""Python values as JSON, so that they come back as they went in and nothing is unpickled.

JSON would turn a tuple into a list and a key into text, so such a value becomes `{TYPE: name, "value": ...}`.
A checkpoint with such values has a `TENSORS_FILE`, even an empty one. Without it, its extras are plain JSON.
"""

import json
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Mapping
from pathlib import Path, PurePath
from typing import Any

import numpy as np
import safetensors.torch
import torch
from torch import Tensor

from megaloom.core.checkpoint.index import DTYPES
from megaloom.core.errors import UserError

TYPE, TENSORS_FILE = "megaloom_type", "extras.safetensors"

_FACTORIES = {kind.__name__: kind for kind in (int, float, list, dict, set)}
_BUILDERS: dict[str, Callable[[Any], Any]] = {
    "tuple": tuple,
    "Size": torch.Size,
    "set": set,
    "frozenset": frozenset,
    "dict": dict,
    "OrderedDict": OrderedDict,
    "Counter": lambda pairs: Counter(dict(pairs)),
    "defaultdict": lambda parts: defaultdict(_FACTORIES.get(parts[0]), parts[1]),
    "deque": lambda parts: deque(*parts),
    "bytes": bytes.fromhex,
    "path": Path,
    "array": lambda parts: np.array(parts[0], parts[1]).reshape(parts[2]),
    "numpy_scalar": lambda parts: np.array(*parts)[()],
}


def pack(extras: Mapping[str, Any], name: str = "extras") -> tuple[dict[str, Any], dict[str, bytes]]:
    """A copy of `extras` as JSON for the index, and the files to attach. An error calls them `name`."""
    tensors: dict[str, Tensor] = {}
    text = json.dumps(_encode(dict(extras), tensors, name))
    return json.loads(text), {TENSORS_FILE: safetensors.torch.save(tensors)} if TYPE in text else {}


def unpack(packed: dict[str, Any], tensors_file: bytes) -> dict[str, Any]:
    return _decode(packed, safetensors.torch.load(tensors_file))


def _encode(value: Any, tensors: dict[str, Tensor], where: str) -> Any:
    """Copies of the tensors in `value` are added to `tensors`, and the result only names them."""

    def typed(name: str, content: Any) -> dict[str, Any]:
        return {TYPE: name, "value": content}

    def members() -> list[Any]:
        # A set is sorted, so that it is alike on all ranks.
        ordered = sorted(value, key=repr) if isinstance(value, set | frozenset) else value
        return [_encode(member, tensors, f"{where}[{index}]") for index, member in enumerate(ordered)]

    if isinstance(value, Tensor) and value.layout == torch.strided and value.dtype in DTYPES.values():
        name = str(len(tensors))
        tensors[name] = value.detach().to("cpu", copy=True).contiguous()
        return typed("tensor", name)
    if isinstance(value, np.ndarray) and not np.ma.isMA(value) and value.dtype.kind in "biuf":
        return typed("array", [value.tolist(), value.dtype.name, list(value.shape)])
    if isinstance(value, np.generic) and value.dtype.kind in "biuf":
        return typed("numpy_scalar", [value.item(), value.dtype.name])
    if value is None or isinstance(value, (bool, int, float, str)):
        return value
    if isinstance(value, list):
        return members()
    if isinstance(value, deque):
        return typed("deque", [members(), value.maxlen])
    for kind in (torch.Size, tuple, set, frozenset):
        if isinstance(value, kind):
            return typed(kind.__name__, members())
    if isinstance(value, bytes):
        return typed("bytes", value.hex())
    if isinstance(value, PurePath):
        return typed("path", str(value))
    if isinstance(value, Mapping):
        pairs = [
            [_encode(key, tensors, f"a key of {where}"), _encode(member, tensors, f"{where}[{key!r}]")]
            for key, member in value.items()
        ]
        if isinstance(value, defaultdict):
            factory = next((name for name, kind in _FACTORIES.items() if kind is value.default_factory), None)
            return typed("defaultdict", [factory, pairs])
        for mapping in (Counter, OrderedDict):
            if isinstance(value, mapping):
                return typed(mapping.__name__, pairs)
        is_plain = TYPE not in value and all(isinstance(key, str) for key in value)
        return dict(pairs) if is_plain else typed("dict", pairs)
    raise UserError(
        f"{where} is a {type(value).__name__}, which a checkpoint can't hold, since it pickles nothing. It "
        "must fit JSON, or be a tuple, set, bytes, array or dense tensor. Save the object's state_dict()."
    )


def _decode(value: Any, tensors: dict[str, Tensor]) -> Any:
    if isinstance(value, list):
        return [_decode(member, tensors) for member in value]
    if not isinstance(value, dict):
        return value
    if TYPE not in value:
        return {key: _decode(member, tensors) for key, member in value.items()}
    if value[TYPE] == "tensor":
        return tensors[value["value"]].clone()
    build = _BUILDERS.get(value[TYPE])
    if build is None:
        raise UserError(
            f"The checkpoint's extras hold a {value[TYPE]!r}, which is unknown. Upgrade megaloom."
        )
    return build(_decode(value["value"], tensors))
