"""Sets aside the checkpoints and the rows of metrics that come after the step from which a run goes on."""

from megaloom.core.checkpoint import store
from megaloom.core.checkpoint.names import KEEP
from megaloom.core.files import writing
from megaloom.core.paths import is_there
from megaloom.core.stores.path import Place
from megaloom.training.console import warn
from megaloom.training.run import data_history
from megaloom.training.run.folder import RunFolder
from megaloom.training.run.mirror import DATA_HISTORY, METRICS
from megaloom.training.run.resume import Start


def rewind_folder(folder: RunFolder, start: Start, stretch: data_history.Stretch) -> None:
    """Make the folder that of a run which has just reached `start`, and goes on with `stretch`. For the first rank."""
    saved = store.saved_steps(folder.checkpoints)
    is_own = start.checkpoint is not None and not start.is_foreign
    later = [path for step, path in saved.items() if step > start.step or not is_own]
    if not later and not start.is_chosen and (step := folder.saved_step()) > start.step:
        warn(f"The run saved step {step}, but {folder.checkpoints} lacks it.")
    if start.checkpoint is None and not start.is_chosen and not later and folder.read_lines(folder.metrics):
        warn(
            f"{folder.path} has metrics but no checkpoint, so the run starts over. The old rows go to "
            "metrics.dropped.*.jsonl."
        )
    is_newest = not (start.is_chosen or start.is_automatic)
    metrics: Place = folder.metrics
    history: Place = folder.path / DATA_HISTORY
    if start.checkpoint is not None and start.is_foreign:
        home = start.checkpoint.path.parent  # Checkpoints that were set aside have both files beside them.
        is_moving = home.resolve() == (folder.path / store.CHECKPOINTS).resolve()  # To checkpoint.dir.
        metrics = metrics if is_moving else home / METRICS
        history = home / DATA_HISTORY
        if home.name == store.CHECKPOINTS and not is_there(history):
            history = home.parent / DATA_HISTORY
    stretches = data_history.continued(folder, history, stretch)
    with writing(folder.checkpoints):
        store.remove_unfinished(folder.checkpoints)
        if later:
            aside = store.set_aside(later, "damaged" if is_own and is_newest else "rolled_back")
            folder.copy_records(aside)
            print(f"Moved {', '.join(path.name for path in later)} to {aside}", flush=True)
        if start.checkpoint is not None and start.is_chosen and not start.is_foreign:
            (start.checkpoint.path / KEEP).touch()  # The next attempt may need it too.
    folder.replace_rows(DATA_HISTORY, stretches, has_copy=bool(later))
    folder.rewind_metrics(start.step, metrics, has_copy=bool(later))
