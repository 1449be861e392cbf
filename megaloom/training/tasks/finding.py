"""From names and paths to the harness's tasks, with their data."""

from collections.abc import Iterator, Mapping
from difflib import get_close_matches
from pathlib import Path
from typing import Any

import yaml
from lm_eval.tasks import TaskManager
from lm_eval.tasks._index import Entry, Kind
from lm_eval.tasks._yaml_loader import load_yaml

from megaloom.core.errors import UserError

_SUFFIXES = (".yaml", ".yml")


def load_tasks(entries: list[str], may_run_code: bool) -> dict[str, Any]:
    """As the harness's `evaluate` takes them."""
    own: dict[str, Path] = {}
    folders: list[Path] = []
    singled_out: set[str] = set()
    # Listing the harness's thousands of files takes long, so it is done only for a name that is not the user's.
    names = [entry for entry in entries if "/" not in entry and not entry.endswith(_SUFFIXES)]
    built_in = TaskManager().task_index if names else {}
    wanted = [name for name in names if name in built_in]
    for entry in (entry for entry in entries if entry not in wanted):
        path = Path(entry).expanduser()
        if not path.exists() and entry in names:
            hint = _nearest(entry, built_in)
            raise UserError(f"{entry} is no task or group of lm-evaluation-harness, and no path. {hint}")
        for name, file in _defined_in(path):
            if (other := own.setdefault(name, file)) != file or name in wanted:
                first = other if other != file else "lm-evaluation-harness"
                raise UserError(f"Both {first} and {file} have a task called {name}. Rename one.")
            singled_out |= set() if path.is_dir() else {name}
            if "group" in _read(file):  # Its members may lie beside it.
                folders.append(path if path.is_dir() else path.parent)

    manager = TaskManager(include_path=[*dict.fromkeys(folders)], include_defaults=False)
    index = manager.task_index
    for name, file in own.items():
        index[name] = _entry(name, file)
    if not built_in and any(name not in index for root in own for name, _ in _members(root, index)):
        built_in = TaskManager().task_index
    index.update({name: entry for name, entry in built_in.items() if name not in index or name in wanted})

    roots = [*dict.fromkeys([*wanted, *own])]
    parts = {name for root in roots for name, _ in _members(root, index) if name != root}
    parts -= {*wanted, *singled_out}  # A folder's group stands for its members.
    tasks: list[Any] = []
    for root in (root for root in roots if root not in parts):
        # Before it is loaded, since some run code as they are imported.
        _check_members(root, index, may_run_code)
        try:
            built = manager._load_spec(root)
        except Exception as error:  # Tasks and data sets bring code of their own.
            raise RuntimeError(f"the task {root} or its data can't be loaded") from error
        tasks += built if isinstance(built, list) else [built]
    loaded = dict(manager.load(tasks))
    for name in (name for name, group in loaded["groups"].items() if not group.get_all_tasks()):
        raise UserError(f"The group {name} has no tasks. List them under `task`, or remove the key `group`.")
    for name, task in loaded["tasks"].items():
        _check_code(name, getattr(task, "UNSAFE_CODE", False), may_run_code)
        if getattr(task, "MULTIMODAL", False):
            raise UserError(
                f"The task {name} has images or sound, and only text can be scored. Leave it out."
            )
    return loaded


def _defined_in(path: Path) -> list[tuple[str, Path]]:
    if not path.exists():
        raise UserError(f"There is no {path}. A task is a name, a YAML file, or a folder of those.")
    files = sorted(file for file in path.rglob("*") if file.suffix in _SUFFIXES) if path.is_dir() else [path]
    configs = {file.resolve(): _read(file) for file in files if ".ipynb_checkpoints" not in file.parts}
    names = ((config.get("group") or config.get("task"), file) for file, config in configs.items())
    if not (found := [(name, file) for name, file in names if isinstance(name, str)]):
        raise UserError(f"{path} defines no task. That takes a YAML file with the key `task` or `group`.")
    return found


def _read(file: Path) -> dict[str, Any]:
    """The harness would pass over a broken file in silence."""
    try:
        return load_yaml(file, resolve_func=False)
    except (OSError, ValueError, yaml.YAMLError) as error:
        raise UserError(f"Can't read the task {file}: {' '.join(str(error).split())}") from None


def _entry(name: str, file: Path) -> Any:
    config = _read(file)
    return Entry(name, Kind.GROUP if "group" in config else Kind.TASK, file, config)


def _members(member: str | dict[str, Any], index: Mapping[str, Any]) -> Iterator[tuple[str, dict[str, Any]]]:
    """Itself and all below it, each with its keys. A group's list has names, and names with keys to change."""
    changes = {} if isinstance(member, str) else member
    name = member if isinstance(member, str) else str(member.get("group") or member.get("task"))
    entry = index.get(name)
    config = ((entry and entry.cfg) or {}) | changes
    yield name, config
    below = sorted(entry.tags) if entry and entry.kind == Kind.TAG else config.get("task")
    for each in below if isinstance(below, list) else ():
        yield from _members(each, index)


def _check_members(root: str, index: Mapping[str, Any], may_run_code: bool) -> None:
    for name, config in _members(root, index):
        if name not in index and not config:
            raise UserError(f"The group {root} has {name}, which is no known task. {_nearest(name, index)}")
        _check_code(name, config.get("unsafe_code"), may_run_code)


def _check_code(name: str, runs_code: object, may_run_code: bool) -> None:
    if runs_code and not may_run_code:
        raise UserError(
            f"The task {name} runs the code that the model writes, with your rights. To allow that, pass "
            "--unsafe-code to megaloom eval, or set train.eval_unsafe_code=true."
        )


def _nearest(name: str, known: Mapping[str, Any]) -> str:
    nearest = get_close_matches(name, known, n=1)
    return f"Did you mean {nearest[0]}?" if nearest else "`lm-eval ls tasks` lists them."
