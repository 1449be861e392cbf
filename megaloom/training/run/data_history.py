"""Which samples each step of a run reads, also where a resume changed the blend or the batch size."""

import base64
import json
from dataclasses import dataclass, field
from typing import Any

from megaloom.core.checkpoint import Checkpoint, extras, store
from megaloom.core.errors import UserError
from megaloom.core.stores.path import Place
from megaloom.training.config.lengths import UNITS
from megaloom.training.config.schema import Config
from megaloom.training.run import inputs as run_inputs
from megaloom.training.run.folder import RunFolder, step_of
from megaloom.training.run.mirror import DATA_HISTORY, METRICS
from megaloom.training.run.tokenizer import with_own_tokenizer

_DECIDES_SAMPLES: Any = {"seed": True, "data": True, "train": {"global_batch_size", "batch_ramp", *UNITS}}


@dataclass(frozen=True)
class Stretch:
    """Steps that read their data under one config."""

    config: Config
    after_step: int = 0
    position: dict[str, Any] | None = None
    """The loader's state after that step."""
    corpora: dict[str, str] = field(default_factory=dict)
    """The fingerprint that each of `data.paths` and `data.texts` had."""
    packings: list[str] = field(default_factory=list)
    """Those of the conversations that the run had read by then, the stretch's own included."""

    def samples_of(self, step: int) -> range:
        """The positions in the sample order that a step of the stretch reads."""
        planned = self.config.train.samples_of(step)
        return range(planned.start + self._ahead, planned.stop + self._ahead)

    @property
    def loader_state(self) -> dict[str, Any] | None:
        """The position, with what it takes to find the steps of `data.phases` from there."""
        return self.position and self.position | {"ahead": self._ahead}

    @property
    def _ahead(self) -> int:
        """Earlier stretches may have had other batch sizes."""
        consumed = self.position["samples"] if self.position else 0
        return consumed - self.config.train.samples_of(self.after_step + 1).start


def continued(folder: RunFolder, source: Place, stretch: Stretch) -> list[str]:
    """The lines of the history in `source`, with `stretch` in the place of whatever was noted from there on."""
    settings = stretch.config.model_dump(mode="json", include=_DECIDES_SAMPLES)
    rows = [row for row in _read(folder, source) if row["after_step"] < stretch.after_step]
    # An iterable set's own state may hold more than JSON does.
    position, files = extras.pack(stretch.position) if stretch.position else (None, {})
    start: dict[str, Any] = {"after_step": stretch.after_step, "position": position}
    if files:
        start["tensors"] = base64.b64encode(files[extras.TENSORS_FILE]).decode()
    inputs = {"corpora": stretch.corpora, "packings": stretch.packings}
    return [json.dumps(row) for row in (*rows, start | {"config": settings} | inputs)]


def stretch_of(config: Config, step: int) -> Stretch:
    """What the run did, for a step that it has trained. For a later one, what a resume with `config` would do."""
    folder = RunFolder.to_read(config.run_dir, config.checkpoint.dir)
    saved = store.saved_steps(folder.checkpoints)
    if step > max([*saved, *map(step_of, folder.read_lines(folder.record(METRICS)))], default=0):
        if not saved:
            return Stretch(config)
        return Stretch(config, max(saved), Checkpoint(saved[max(saved)]).extras["data"])
    path = folder.record(DATA_HISTORY)
    row = next((row for row in reversed(_read(folder, path)) if row["after_step"] < step), None)
    if row is None:
        raise UserError(
            f"{path} does not say what step {step} read. To see what a new run with this config would read, "
            "give another run_dir."
        )
    given, config, before = config, config.updated(**row["config"]), row.get("corpora", {})
    now = _fingerprints(config)
    if gone := {entry: fingerprint for entry, fingerprint in before.items() if entry not in now}:
        config = _with_new_places(config, gone, given)
    if changed := run_inputs.changed_corpora(before, now):
        raise UserError(
            f"{changed[0]} is no longer the corpus that step {step} read. Put that back to see its samples."
        )
    position = row["position"]
    if "tensors" in row:
        position = extras.unpack(position, base64.b64decode(row["tensors"]))
    return Stretch(config, row["after_step"], position, packings=row.get("packings", []))


def _fingerprints(config: Config) -> dict[str, str]:
    return run_inputs.fingerprints(with_own_tokenizer(config) if config.data.texts else config)


def _with_new_places(config: Config, gone: dict[str, str], given: Config) -> Config:
    """Sources that are `gone` from where a step read them may be in today's config under other names."""
    places = {fingerprint: entry for entry, fingerprint in _fingerprints(given).items()}
    moved = {entry: places.get(fingerprint, entry) for entry, fingerprint in gone.items()}
    changes = {
        key: [moved.get(entry, entry) for entry in getattr(config.data, key)] for key in ("paths", "texts")
    }
    for key in ("valid_paths", "test_paths"):  # They are opened too, but decide no training sample.
        if getattr(config.data, key) and getattr(given.data, key):
            changes[key] = getattr(given.data, key)
    return config.updated(data=changes)


def _read(folder: RunFolder, path: Place) -> list[dict[str, Any]]:
    try:
        return [json.loads(line) for line in folder.read_lines(path) if line.strip()]
    except ValueError:
        raise UserError(f"{path} is damaged. Remove it: only `megaloom data show` needs it.") from None
