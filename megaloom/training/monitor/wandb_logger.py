"""Rows of metrics for Weights & Biases."""

import uuid

from megaloom.core.files import replace_durably
from megaloom.training.callbacks import Callback, Row, Run
from megaloom.training.config.train import WandbConfig
from megaloom.training.run.mirror import WANDB_ID


class WeightsAndBiases(Callback):
    def __init__(self, section: WandbConfig) -> None:
        self._section = section

    def on_start(self, run: Run) -> None:
        import wandb

        folder, section = run.config.run_dir, self._section
        if not (id_file := folder / WANDB_ID).exists() or run.step == 0:
            replace_durably(id_file, uuid.uuid4().hex[:16].encode())
        self._log = wandb.init(
            project=section.project,
            entity=section.entity,
            name=section.name or folder.resolve().name,
            mode=section.mode,
            dir=str(folder),
            id=id_file.read_text().strip(),
            resume="allow",
            config=run.config.model_dump(mode="json"),
            settings=wandb.Settings(console="off"),
        )
        # Its own step counter can't go back, so it would drop the rows of steps that are trained again.
        self._log.define_metric("*", step_metric="step")
        self._exit_code = 1

    def on_log(self, run: Run, row: Row) -> None:
        self._log.log(row)

    def on_end(self, run: Run) -> None:
        self._exit_code = 0

    def close(self) -> None:
        self._log.finish(exit_code=self._exit_code)
