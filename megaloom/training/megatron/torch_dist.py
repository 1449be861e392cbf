"""Megatron's `torch_dist` format: whole tensors by name, in chunks that are spread over `.distcp` files."""

import itertools
import json
import re
from argparse import Namespace
from collections.abc import Iterable
from functools import cache, lru_cache, partial
from pathlib import Path
from typing import Any

from megaloom.core.errors import UserError
from megaloom.core.files import DamagedCheckpoint
from megaloom.data.text_encoding import printable
from megaloom.training.megatron import buckets, views
from megaloom.training.megatron.files import MASTER, MOMENTS, Files
from megaloom.training.megatron.parameters import Parameter, Parameters, Place, first_of
from megaloom.training.megatron.pickles import Archive, load_pickle, understanding
from megaloom.training.megatron.views import Stored

BACKEND, METADATA = "metadata.json", ".metadata"
_OPTIMIZER = re.compile(r"(chained_\d+\.)?optimizer\.")
_UNUSED = re.compile(r"rng_state|rerun_state_machine|.*_extra_state")
_BUCKET = re.compile(r"(.*\.gbuf_idx_\d+)\.dtype_.*\.(bucket_idx_\d+\.\w+)")
_OPEN_CHUNKS = 256


class TorchDist(Files):
    def __init__(self, folder: Path, with_optimizer: bool) -> None:
        self._with_optimizer = with_optimizer
        with understanding(path := folder / BACKEND):
            if (backend := json.loads(path.read_bytes())["sharded_backend"]) != "torch_dist":
                raise UserError(
                    f"{path} names the format {printable(backend)}. megaloom reads torch_dist and torch."
                )
        self.index = folder / METADATA
        self._load, self._tensor = lru_cache(_OPEN_CHUNKS)(Archive.load), cache(self._tensor)  # type: ignore[method-assign]
        with understanding(self.index), self.index.open("rb") as file:
            metadata = load_pickle(file).state
            entries = metadata["state_dict_metadata"].items()
            self._tensors = {
                key: entry.state for key, entry in entries if entry.state and "size" in entry.state
            }
            self._archives = {
                (where.state["fqn"], where.state.get("offset")): _archive(folder, **stored.state)
                for where, stored in metadata["storage_data"].items()
            }
            self._objects = {
                key.partition("/")[0]: each for (key, _), each in self._archives.items() if "/" in key
            }
            self._buckets = {
                "{}.{}".format(*m.groups()): m[0] for m in map(_BUCKET.fullmatch, self._tensors) if m
            }
            self._check_sizes()
            if "common_state" in self._objects:
                self.common = self._object("common_state")
            else:
                self.common = self._archives.setdefault(
                    ("common", None), Archive(folder / "common.pt")
                ).load()

    def bind(self, model: Parameters, args: Namespace) -> None:
        super().bind(model, args)
        self._spots = cache(self._find_spots)

    def archives(self) -> list[Archive]:
        """The optimizer's state is most of the bytes, and a job that loads only the weights reads none of it."""
        archives = self._archives.items()
        return [each for (key, _), each in archives if self._with_optimizer or not _OPTIMIZER.match(key)]

    def surplus(self) -> list[str]:
        used = {self._locate(each)[0] for found in self._model.by_name.values() for _, each in found}
        return [
            key for key in self._tensors if not (key in used or _OPTIMIZER.match(key) or _UNUSED.match(key))
        ]

    def weight(self, place: Place, parameter: Parameter) -> Stored:
        key, index = self._locate(parameter)
        return views.entry_of(self._tensor(key), index)

    def state_keys(self, place: Place, parameter: Parameter) -> Iterable[str]:
        if self._flat_prefix(place, parameter, 0) is not None:
            return MASTER, *MOMENTS
        return [key for key in (MASTER, *MOMENTS, "momentum_buffer") if self._named(key, parameter)]

    def state(self, key: str, place: Place, parameter: Parameter) -> Stored:
        prefix = partial(self._flat_prefix, place, parameter)
        if (name := self._named(key, parameter)) is not None:
            return self._in_model_space(name, parameter)
        if f"{prefix(0)}.param_state" in self._objects:
            return self._gathered(
                key, place, parameter, lambda rank: self._object(f"{prefix(rank)}.param_state")
            )
        model, apart = self._model, self._is_apart(parameter)
        ranks, index = model.ranks_of(parameter), self._buffer_index(place, apart)

        def slice_of(rank: int) -> Stored:
            [lengths] = self._object(f"{prefix(rank)}.per_bucket_numel_unpadded")[index].values()
            spot = self._spots(place, apart, model.expert_rank(parameter), tuple(lengths))[parameter]
            bucket = self._buckets[f"{prefix(rank)}.gbuf_idx_{index}.bucket_idx_{spot.bucket}.{key}"]
            return views.unflattened(self._tensor(bucket), spot.start, parameter.local_shape(ranks))

        return parameter.from_slices(ranks, slice_of)

    def optimizer_header(self) -> Any:
        own = [key for key in self._objects if re.search(r"dp_group_idx_0\.(optimizer|grad_scaler)$", key)]
        return [self.common["optimizer"], *map(self._object, own)]

    def _locate(self, parameter: Parameter) -> tuple[str, tuple[int, ...]]:
        """Its key, and its place along the axes of layers and experts."""
        names, index = list(parameter.names), () if parameter.expert is None else (parameter.expert,)
        if parameter.expert is not None:
            names = [name.replace("mlp.linear", "mlp.experts.experts.linear") for name in names]
        if parameter.stack is None:
            return first_of(names, self._tensors), index
        stacked = [f"{parameter.stack}.layers.{name}" for name in names]
        key = first_of(
            [*(f"{parameter.stack}.layers.{parameter.layer}.{n}" for n in names), *stacked], self._tensors
        )
        return key, (parameter.layer, *index) if key in stacked else index

    def _named(self, key: str, parameter: Parameter) -> str | None:
        chains, keys = ("", "chained_0.", "chained_1."), (key, *["fp32_param"] * (key == MASTER))
        weight = self._locate(parameter)[0]
        names = (f"{chain}optimizer.state.{key}.{weight}" for chain in chains for key in keys)
        return next((name for name in names if name in self._tensors), None)

    def _in_model_space(self, name: str, parameter: Parameter) -> Stored:
        stored = views.entry_of(self._tensor(name), self._locate(parameter)[1])
        if len(stored.shape) == len(parameter.shape):
            return stored
        # A grid of flattened pieces.
        shape = [size // pieces for size, pieces in zip(parameter.shape, stored.shape[:-1], strict=True)]
        tiles = [
            (
                [i * size for i, size in zip(at, shape, strict=True)],
                views.unflattened(views.entry_of(stored, at), 0, shape),
            )
            for at in itertools.product(*map(range, stored.shape[:-1]))
        ]
        return views.tiled(parameter.shape, tiles)

    def _flat_prefix(self, place: Place, parameter: Parameter, rank: int) -> str | None:
        """What the keys begin with under which a tensor-parallel rank saved its buckets."""
        model, chains, group = self._model, ["", "chained_0."], rank + self._model.tp * place.stage
        if self._is_apart(parameter):
            chains = ["chained_1."]
            group = rank + model.expert_tp * (model.expert_rank(parameter) + model.ep * place.stage)
        prefixes = (f"{chain}optimizer.distributed.dp_group_idx_{group}" for chain in chains)
        return next((prefix for prefix in prefixes if f"{prefix}.optimizer" in self._objects), None)

    def _find_spots(
        self, place: Place, apart: bool, expert_rank: int, lengths: tuple[int, ...]
    ) -> dict[Parameter, buckets.Spot]:
        return buckets.spots_in(lengths, self._members(place, apart, expert_rank), self._model)

    def _tensor(self, key: str) -> Stored:
        chunks = [(chunk.state["offsets"], chunk.state["sizes"]) for chunk in self._tensors[key]["chunks"]]
        tiles = [
            (at, views.later(shape, partial(self._load, self._archives[key, at]))) for at, shape in chunks
        ]
        return views.tiled(self._tensors[key]["size"], tiles)

    def _object(self, key: str) -> Any:
        return self._load(self._objects[key])[0]

    def _check_sizes(self) -> None:
        needed: dict[Path, int] = {}
        for archive in self._archives.values():
            needed[archive.path] = max(needed.get(archive.path, 0), archive.start + (archive.length or 0))
        for path, size in needed.items():
            with understanding(path):
                if (found := path.stat().st_size) < size:
                    raise DamagedCheckpoint(f"{path} has {found:,} bytes, but {size:,} were written.")


def _archive(folder: Path, relative_path: str, offset: int, length: int, **_: object) -> Archive:
    if Path(relative_path).name != relative_path or relative_path == "..":
        raise DamagedCheckpoint(
            f"{folder / METADATA} names {printable(relative_path)}, which is outside its folder."
        )
    return Archive(folder / relative_path, offset, length)
