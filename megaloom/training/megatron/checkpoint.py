"""A checkpoint of Megatron's, presented as one of ours: the same names, sections and config keys."""

import re
from collections.abc import Mapping
from contextlib import suppress
from functools import cache, cached_property, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from megaloom.core.checkpoint import boxes, store
from megaloom.core.checkpoint.boxes import Box
from megaloom.core.checkpoint.foreign import ITERATIONS, TRACKER, beside, is_megatron_iteration
from megaloom.core.checkpoint.index import BUFFERS, LOSS_SCALE, PER_ELEMENT, SCALARS, WEIGHTS, Index
from megaloom.core.checkpoint.reader import TOKENIZER, Checkpoint, StoredTensors
from megaloom.core.checkpoint.source import some_of
from megaloom.core.errors import UserError, either
from megaloom.core.files import reading
from megaloom.data.text_encoding import printable, read_text
from megaloom.data.tokenizers.load import load_tokenizer
from megaloom.models.families.registry import BUILT_IN
from megaloom.models.provider import SOURCES
from megaloom.training.config import config_file
from megaloom.training.config.checkpoint import TakenOver
from megaloom.training.megatron.arguments import Arguments, idle_flags, model_flags, release_of
from megaloom.training.megatron.files import MASTER, MOMENTS, Files, numbers_under
from megaloom.training.megatron.legacy import Legacy
from megaloom.training.megatron.model import model_keys
from megaloom.training.megatron.parameters import Parameters
from megaloom.training.megatron.pickles import understanding
from megaloom.training.megatron.run_keys import run_sections
from megaloom.training.megatron.torch_dist import TorchDist
from megaloom.training.megatron.views import Stored, View

_RELEASED = "release"
_OPTIMIZERS = {"adam": "AdamW", "sgd": "SGD", "muon": "Muon", "dist_muon": "Muon"}
_FP8_ROUNDING = 0.1
_ELEMENTS_IN_A_READ = 2**20  # Each view on the way makes a copy.


def find_iteration(folder: Path, step: int | None = None) -> Path:
    """Of Megatron's --save folder, the one at `step` or else the one that it last finished."""
    if is_megatron_iteration(folder):
        if step is not None:
            raise UserError(f"--ckpt-step {step}, but {folder} is one checkpoint. Remove the flag.")
        return folder
    with reading(folder):
        saved = [path.name for path in sorted(folder.glob(ITERATIONS))]
        if (folder / _RELEASED).is_dir():
            saved.append(_RELEASED)
    way_out = (
        f"Name the folder of one checkpoint: {either(saved[-3:])}." if saved else "It has no checkpoint."
    )
    if step is None and not (folder / TRACKER).exists():
        raise UserError(f"{folder} lacks {TRACKER}, so its last save may not have been finished. {way_out}")
    latest = read_text(folder / TRACKER).strip() if step is None else str(step)
    if not re.fullmatch(f"[0-9]{{1,12}}|{_RELEASED}", latest):
        raise UserError(
            f"{folder / TRACKER} holds neither an iteration's number nor '{_RELEASED}'. {way_out}"
        )
    path = folder / (latest if latest == _RELEASED else f"iter_{int(latest):07d}")
    if not is_megatron_iteration(path):
        source = folder / TRACKER if step is None else "--ckpt-step"
        raise UserError(f"{source} names {path}, which holds no checkpoint. {way_out}")
    if step is None and (ours := store.saved_steps(beside(folder) / store.CHECKPOINTS)):
        raise UserError(
            f"The run of {folder} went on in {beside(folder)}, to step {max(ours)}. Name that folder, or {path} "
            "for Megatron's last checkpoint."
        )
    return path


class MegatronCheckpoint(Checkpoint):
    def __init__(self, folder: Path, with_optimizer: bool = False) -> None:
        """Without the optimizer's state, `weights` are the model's own and not its masters."""
        self.path = find_iteration(folder)
        is_legacy = any(self.path.glob("mp_rank_*"))
        files = self._files = Legacy(self.path) if is_legacy else TorchDist(self.path, with_optimizer)
        with understanding(files.index):
            args = self.args = self._arguments(files)
            self.is_released = self.path.name == _RELEASED or files.common["iteration"] == _RELEASED
            self.step = 0 if self.is_released else int(files.common["iteration"])
            self._describe(files)
            files.bind(model := Parameters(self.provider, args, release_of(args)), args)
            if surplus := files.surplus():
                raise UserError(
                    f"{self.path} holds {printable(some_of(surplus))}, which megaloom's GPT model lacks."
                )
            self._sections = self._model_sections(model)
            has_optimizer = "optimizer" in files.common and not self.is_released
            if with_optimizer and has_optimizer:
                self._sections |= self._optimizer_sections(model)
        self.weights = self.section(WEIGHTS)
        optimizer = _OPTIMIZERS.get(args.optimizer, printable(args.optimizer)) if has_optimizer else None
        listed: dict[str, Any] = {"tensors": self._sections, "files": {}, "optimizer": optimizer}
        self.index = Index.model_construct(layout={"dp": args.data_parallel_size}, **listed)

    @cached_property
    def extras(self) -> dict[str, Any]:
        position = {"order": "megatron", "samples": self.record.samples, "by_megatron": True}
        return {"data": position, "metrics": {}, "usage": {"end": _null_end_token(self.args)}}

    def tokenizer(self) -> str | None:
        """The files that were saved along, or those that the run named if they can be read here."""
        for spec in (self.path / TOKENIZER, self.args.tokenizer_model, self.args.vocab_file):
            is_on_hub = (
                spec is self.args.tokenizer_model and self.args.tokenizer_type == "HuggingFaceTokenizer"
            )
            with suppress(UserError):
                if isinstance(spec, str | Path) and (is_on_hub or Path(spec).exists()):
                    load_tokenizer(str(spec))
                    return str(spec)
        return None

    def section(self, name: str) -> StoredTensors:
        return _Section(self._sections.get(name, {}), self._files.index)

    def check_files(self, share: slice = slice(None)) -> None:
        """Every byte, since a checksum covers a whole chunk and a rank may need only a part of one."""
        for archive in self._files.archives()[share]:
            archive.verify()

    def _arguments(self, files: Files) -> Arguments:
        if "args" not in files.common:
            raise UserError(
                f"{self.path} stores no arguments, so its model is unknown. megaloom reads the checkpoints of "
                "Megatron-LM's pretrain_gpt.py."
            )
        return Arguments(**files.common["args"].state)

    def _describe(self, files: Files) -> None:
        args, schedule = self.args, files.common.get("opt_param_scheduler")
        try:
            fields = {
                key.removeprefix("model."): value
                for key, value in model_keys("gpt", model_flags(args)).items()
            }
            name = fields.pop("provider")
            self.provider = config_file.validate(
                BUILT_IN[name], fields | {"vocab_size": args.padded_vocab_size}, "model"
            )
        except UserError as error:
            raise UserError(f"{self.path}: {error}") from None
        samples = int(args.consumed_train_samples or 0)
        self.record = TakenOver(
            release=f"0.{release_of(args)}",
            idle_flags=idle_flags(args),
            step=self.step,
            samples=samples,
            uncounted_samples=max(samples - int(schedule["num_steps"]), 0) if schedule else 0,
            batch_size=args.global_batch_size,
        )
        model = {"provider": name, **self.provider.model_dump(mode="json", exclude=set(SOURCES))}
        self.config = {"model": model, **run_sections(args, schedule, self.record)}

    def _model_sections(self, model: Parameters) -> dict[str, dict[str, Stored]]:
        def stored(name: str) -> Stored:
            return model.as_ours(name, self._files.weight)

        # Some of our families always have the router's bias.
        buffers = {
            name: stored(name) if name in model.by_name else _constant(torch.zeros(shape))
            for name, shape in model.buffer_shapes.items()
        }
        return {WEIGHTS: {name: stored(name) for name in model.shapes}, BUFFERS: buffers}

    def _optimizer_sections(self, model: Parameters) -> dict[str, dict[str, Stored]]:
        files, weights = self._files, dict(self._sections[WEIGHTS])
        sections: dict[str, dict[str, Stored]] = {WEIGHTS: weights}
        header = cache(files.optimizer_header)
        step = cache(
            lambda: _constant(torch.tensor(float(max(numbers_under(("step", "common_step"), header())))))
        )
        for name in model.shapes:
            keys = set(files.state_keys(*model.by_name[name][0]))
            if keys - {MASTER} not in (set(MOMENTS), {"momentum_buffer"}):
                raise LookupError(f"it lacks the optimizer's state for {model.by_name[name][0][1].names[0]}")
            for key in keys:
                state = model.as_ours(name, partial(files.state, key))
                if key == MASTER:
                    weights[name] = _checked_master(name, state, weights[name], self.args.fp8_param_gather)
                else:
                    sections.setdefault(f"{PER_ELEMENT}/{key}", {})[name] = state
            if MOMENTS[0] in keys:
                sections.setdefault(f"{SCALARS}/step", {})[name] = step()
        for ours, theirs in (("value", "scale"), ("good_steps", "growth_tracker")):
            for number in numbers_under((theirs,), header()):
                sections.setdefault(LOSS_SCALE, {})[ours] = _constant(torch.tensor(number))
        return sections


class _Section(StoredTensors):
    def __init__(self, tensors: Mapping[str, Stored], index: Path) -> None:
        self._tensors, self._index = tensors, index
        self.shapes = {name: tensor.shape for name, tensor in tensors.items()}

    def dtype(self, name: str) -> torch.dtype:
        return self._read(name, (slice(0, 1),) * len(self.shapes[name])).dtype

    def read_into(self, name: str, box: Box, out: Tensor) -> None:
        for part in boxes.cut_to_size(box, _ELEMENTS_IN_A_READ):
            out[boxes.relative(part, box)] = self._read(name, part)

    def _read(self, name: str, box: Box) -> Tensor:
        with understanding(self._index):
            return self._tensors[name].read(box)


def _null_end_token(args: Arguments) -> int | None:
    """Any other tokenizer has files that tell it."""
    if args.tokenizer_type != "NullTokenizer" or not args.vocab_size:
        return None
    end = args.null_tokenizer_eod_id
    return int(args.vocab_size) - (release_of(args) >= 18) if end is None else int(end)


def _constant(values: Tensor) -> View:
    return View(tuple(values.shape), values.__getitem__)


def _checked_master(name: str, master: Stored, weight: Stored, is_fp8: bool) -> View:
    """Flat state has no names, so one row of each read shows that it was found in the right place."""

    def read(box: Box) -> Tensor:
        values = master.read(box)
        row = (*(slice(side.start, side.start + 1) for side in box[:-1]), box[-1])
        rounded = weight.read(row)
        found = values[boxes.relative(row, box)].to(rounded.dtype).float()
        if not (found - rounded).norm() <= (_FP8_ROUNDING * found.norm() if is_fp8 else 0):
            raise ValueError(f"the optimizer's master copy of {name} is not the model's weight")
        return values

    return View(master.shape, read)
