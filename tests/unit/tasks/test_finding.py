import pytest

from megaloom import UserError
from tests.unit.tasks.helpers import needs_harness, write_choices

pytestmark = [pytest.mark.slow, needs_harness]


def load(*entries, may_run_code=False):
    from megaloom.training.tasks.finding import load_tasks

    return list(load_tasks([*map(str, entries)], may_run_code)["tasks"])


def test_a_file_or_a_folder_brings_only_its_own_tasks(tmp_path):
    first, _, _ = (write_choices(tmp_path / "a", name) for name in ("one", "two", "three"))
    (group := tmp_path / "a" / "group.yaml").write_text("group: g\ntask: [one, {task: two, num_fewshot: 1}]")
    assert load(first, first) == ["one"]
    assert load(group) == ["one", "two"]
    assert load(tmp_path / "a") == ["one", "two", "three"]
    with pytest.raises(UserError, match=r"Both .* have a task called one"):
        load(first, write_choices(tmp_path / "b", "one"))


@pytest.mark.parametrize(
    ("text", "cause"),
    [("task: [", "Can't read the task"), ("a: 1", "defines no task"), ("group: g\ntask: t", "has no tasks")],
)
def test_a_file_that_is_no_task_is_refused(tmp_path, text, cause):
    (tmp_path / "task.yaml").write_text(text)
    with pytest.raises(UserError, match=cause):
        load(tmp_path)


def test_the_harnesss_own_names_are_known_and_its_code_tasks_refused(tmp_path, monkeypatch):
    from lm_eval.tasks import TaskManager

    listed = TaskManager()
    monkeypatch.setattr(
        "megaloom.training.tasks.finding.TaskManager",
        lambda **options: TaskManager(**options) if options else listed,
    )
    monkeypatch.chdir(tmp_path)
    write_choices(tmp_path / "mine")
    (tmp_path / "humaneval").mkdir()
    (tmp_path / "code.yaml").write_text("group: code\ntask: [mbpp]")
    (tmp_path / "typo.yaml").write_text("group: typo\ntask: [choises]")
    assert load("mine") == ["choices"]
    for entry, cause in {
        "helaswag": "no task or group.*Did you mean hellaswag",
        "typo.yaml": "has choises.*Did you mean choices",
        "gone/task.yaml": "There is no gone/task.yaml",
        "humaneval": "humaneval runs the code.*--unsafe-code",
        "code.yaml": "mbpp runs the code",
    }.items():
        with pytest.raises(UserError, match=cause):
            load(entry)
