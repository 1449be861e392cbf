"""The callbacks' own states, to and from a checkpoint's extras.

A state has no description, so only its values tell whether ranks hold the same one. Each different one is stored once.
"""

import hashlib
import json
from collections import Counter
from collections.abc import Mapping, Sequence
from copy import deepcopy
from typing import Any

from megaloom.core import comm
from megaloom.core.checkpoint import Checkpoint, extras
from megaloom.core.checkpoint.buffers import layout_of
from megaloom.core.checkpoint.together import on_every_rank
from megaloom.core.errors import UserError
from megaloom.core.state import ParallelState
from megaloom.training.callbacks import Callback
from megaloom.training.console import warn

_CALLBACKS = "callbacks"
_METHODS = ("state_dict", "load_state_dict")

_Packed = tuple[dict[str, Any], dict[str, bytes]]


class CallbackStates:
    """All ranks must make the same calls. A callback may be on only some of them."""

    def __init__(
        self, callbacks: Sequence[Callback], loggers: Sequence[Callback], state: ParallelState
    ) -> None:
        self._state, self._host = state, state.host
        self._callbacks: dict[str, Callback] = {}
        on_every_rank(lambda: self._callbacks.update(_by_name(callbacks)), self._host)
        self._names = sorted(comm.merge_objects(dict.fromkeys(self._callbacks), self._host))
        self._loaded: set[str] = set()
        self._at_start: dict[str, _Packed] = {}
        for logger in (logger for logger in loggers if _overridden(logger)):
            self._warn(f"The state of the logger {type(logger).__name__} is not saved. Pass it in callbacks.")

    def load(self, checkpoint: Checkpoint | None) -> None:
        """As the job begins, and after a rollback."""
        if checkpoint is None:
            return
        saved = checkpoint.extras.get(_CALLBACKS, {})
        self._check_counts(saved, checkpoint)
        found = {name: self._own(name, saved[name], checkpoint) for name in self._names if name in saved}
        for name in sorted(saved.keys() - self._names):
            self._warn(f"The job has no callback {name}, so later checkpoints lack the state that it had.")
        for name in self._names:
            if not found.get(name) and name not in self._at_start:
                self._warn(f"{checkpoint.path} has no state of the callback {name}, so none is loaded.")
        for name, callback in self._callbacks.items():
            if states := found.get(name):
                self._loaded.add(name)
                callback.load_state_dict(deepcopy(states[0]))
            elif name in self._at_start:
                callback.load_state_dict(_unpacked(self._at_start[name]))

    def check(self, may_go_back: bool) -> None:
        """After `on_start`. If the run `may_go_back` to a checkpoint from before a callback, its state is kept."""
        packed = {}

        def pack_all() -> None:
            packed.update({name: _packed(name, callback) for name, callback in self._callbacks.items()})

        on_every_rank(pack_all, self._host)
        if may_go_back:
            self._at_start = {name: state for name, state in packed.items() if name not in self._loaded}

    def gather(self) -> tuple[dict[str, Any], str | None]:
        """The extras, whole on the first rank, and why a state is missing from them, if one is."""
        if not self._names:
            return {}, None
        packed, problem = {}, None
        for name, callback in self._callbacks.items():
            try:
                packed[name] = _packed(name, callback)
            except UserError as error:
                problem = name, str(error)
        digests = {name: _digest(state) for name, state in packed.items()}
        everyone = comm.all_gather_objects((digests, problem), self._host)
        holders: dict[str, dict[bytes, list[int]]] = {}
        for rank, (theirs, _) in enumerate(everyone):
            for name, digest in theirs.items():
                holders.setdefault(name, {}).setdefault(digest, []).append(rank)
        problems = dict(problem for _, problem in everyone if problem)
        to_send = {
            name: packed[name] for name in packed if holders[name][digests[name]][0] == self._host.rank
        }
        sent = comm.all_to_all_objects({0: to_send} if to_send else {}, self._host)
        saved: dict[str, dict[str, Any]] = {}
        for name in sorted(holders.keys() - problems.keys()) if self._host.rank == 0 else ():
            camps = list(holders[name].values())
            saved[name] = {"states": [_unpacked(sent[ranks[0]][name]) for ranks in camps]}
            if len(camps) > 1:
                saved[name] |= {"ranks": camps, "layout": self._layout}
        return {_CALLBACKS: saved}, next(iter(problems.values()), None)

    def carried(self, checkpoint: Checkpoint) -> dict[str, Any]:
        """The extras for a copy of `checkpoint`."""
        saved = checkpoint.extras.get(_CALLBACKS, {})
        kept = {name: saved[name] for name in self._names if name in saved}
        return {_CALLBACKS: kept} if kept else {}

    @property
    def _layout(self) -> dict[str, Any]:
        layout = self._state.layout
        return layout_of(self._state) | {"order": layout.order, "v_shaped": layout.v_shaped}

    def _own(self, name: str, saved: dict[str, Any], checkpoint: Checkpoint) -> list[Any]:
        """This rank's state, if there is one."""
        if "ranks" not in saved:
            return saved["states"]
        if saved["layout"] != self._layout:
            raise UserError(
                f"The state of the callback {name} differs between the ranks that saved {checkpoint.path}, so it "
                "can't move to another layout. Keep the layout, or leave the callback out of one job to drop its "
                "state."
            )
        pairs = zip(saved["states"], saved["ranks"], strict=True)
        return [state for state, ranks in pairs if self._host.rank in ranks]

    def _check_counts(self, saved: dict[str, Any], checkpoint: Checkpoint) -> None:
        then, now = (Counter(name.partition("#")[0] for name in names) for names in (saved, self._names))
        for kind in sorted(then.keys() & now.keys()):
            if then[kind] != now[kind]:
                raise UserError(
                    f"The job has {now[kind]} callbacks of the class {kind}, but {checkpoint.path} has the states of "
                    f"{then[kind]}, and only their order tells them apart. Keep the number, and give a new one a "
                    "subclass of its own."
                )

    def _warn(self, text: str) -> None:
        if self._host.rank == 0:
            warn(text)


def _overridden(callback: Callback) -> list[str]:
    own = {name: getattr(Callback, name) for name in _METHODS}
    return [name for name in _METHODS if getattr(type(callback), name, own[name]) is not own[name]]


def _by_name(callbacks: Sequence[Callback]) -> dict[str, Callback]:
    """Those that keep a state. The second of a class is `Name#2`."""
    named, seen = {}, Counter[str]()
    for callback in callbacks:
        kind, methods = type(callback).__name__, _overridden(callback)
        if len(methods) == 1:
            (lacking,) = set(_METHODS) - set(methods)
            raise UserError(f"The callback {kind} has {methods[0]}() but no {lacking}(). Give it both.")
        if methods:
            seen[kind] += 1
            named[kind if seen[kind] == 1 else f"{kind}#{seen[kind]}"] = callback
    return named


def _packed(name: str, callback: Callback) -> _Packed:
    try:
        state = callback.state_dict()
    except Exception as error:  # It must not cost the checkpoint that is being made.
        raise UserError(f"{name}.state_dict() failed with {error!r}.") from error
    if not isinstance(state, Mapping):
        raise UserError(f"{name}.state_dict() returned a {type(state).__name__}. Return a dictionary.")
    return extras.pack(state, f"{name}.state_dict()")


def _unpacked(packed: _Packed) -> Any:
    values, files = packed
    return extras.unpack(values, files[extras.TENSORS_FILE]) if files else deepcopy(values)


def _digest(packed: _Packed) -> bytes:
    values, files = packed
    digest = hashlib.sha256(json.dumps(values, sort_keys=True).encode())
    digest.update(files.get(extras.TENSORS_FILE, b""))
    return digest.digest()
