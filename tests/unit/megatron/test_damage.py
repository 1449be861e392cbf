"""What is damaged, unknown or no checkpoint at all is an error that names it, and no pickle runs code."""

import os
import pickle
import re
import shutil
from pathlib import Path

import pytest
import torch

from megaloom.cli import main
from megaloom.core.checkpoint.foreign import TRACKER
from megaloom.core.errors import UserError
from megaloom.training.megatron.checkpoint import MegatronCheckpoint
from tests.unit.megatron.helpers import config_of, translated
from tests.unit.megatron.unbroken import FLAT, LEGACY, PP, SECTIONS, TP

DIST, OLD = "iter_0000003", "iter_0000003/mp_rank_01_001"


@pytest.fixture(scope="module")
def sound(unbroken, tmp_path_factory):
    folder, run = tmp_path_factory.mktemp("sound"), unbroken("llama")
    run.write(folder / "dist", release=18)
    run.write(folder / "legacy", f"{LEGACY} {FLAT} {TP} {PP}")
    return folder


def copy_of(sound, file, tmp_path):
    return shutil.copytree(sound / ("legacy" if "mp_rank" in file else "dist"), tmp_path / "theirs")


def read_all(folder):
    checkpoint = MegatronCheckpoint(folder, with_optimizer=True)
    checkpoint.check_files()
    sections = map(checkpoint.section, SECTIONS.values())
    return [section.read(name) for section in sections for name in section.shapes]


def truncate(path):
    os.truncate(path, path.stat().st_size // 2)


def flip_a_value(path):
    """In the file's last tensor."""
    content = bytearray(path.read_bytes())
    start = [found.end() for found in re.finditer(rb"/data/\d+FB..Z*", content, re.DOTALL)][-1]
    content[start] ^= 1
    path.write_bytes(content)


def holding(content):
    return lambda path: path.write_bytes(content)


JUNK = holding(b"<html>Not found</html>\n" * 9999)
ARCHIVES = [f"{DIST}/common.pt", f"{OLD}/model_optim_rng.pt", f"{OLD}/distrib_optim.pt"]
SHARD, INDEX, BACKEND = (f"{DIST}/{name}" for name in ("__0_1.distcp", ".metadata", "metadata.json"))
DAMAGE = [
    *((file, Path.unlink, "No such file|is missing") for file in (*ARCHIVES, SHARD, INDEX, BACKEND)),
    *((file, truncate, "is damaged") for file in (*ARCHIVES, INDEX, BACKEND)),
    *((file, JUNK, "is damaged") for file in (*ARCHIVES, SHARD, INDEX, BACKEND)),
    *((file, flip_a_value, "fails its checksum") for file in (*ARCHIVES, SHARD)),
    (SHARD, truncate, "bytes, but .* were written"),
    (INDEX, holding(pickle.dumps([1])), "not as Megatron writes it"),
    (BACKEND, holding(b'{"sharded_backend": "zarr"}'), "names the format zarr"),
    (TRACKER, holding(b""), "neither an iteration's number"),
    (TRACKER, JUNK, "neither an iteration's number"),
    (TRACKER, holding(b"4"), "iter_0000004, which holds no checkpoint"),
    (TRACKER, Path.unlink, "may not have been finished"),
]


@pytest.mark.parametrize(("file", "damage", "cause"), DAMAGE)
def test_damage_is_an_error_that_names_the_file_and_the_cause(file, damage, cause, sound, tmp_path):
    damage((folder := copy_of(sound, file, tmp_path)) / file)
    with pytest.raises(UserError, match=cause) as error:
        read_all(folder)
    assert file in str(error.value) and "\n" not in str(error.value)


def test_a_job_and_a_command_report_damage_once_and_write_nothing(unbroken, sound, tmp_path, capsys):
    flip_a_value((folder := copy_of(sound, OLD, tmp_path)) / ARCHIVES[1])
    with pytest.raises(UserError) as error:
        unbroken("llama").train(f"--load {folder} --save {tmp_path}/run --save-interval 3", ranks=2)
    assert main(["export", str(folder), f"{tmp_path}/export"]) != 0
    for message in (str(error.value), capsys.readouterr().err):
        assert message.count(f"{folder / ARCHIVES[1]} fails its checksum") == 1
    assert not any(tmp_path.glob("run/checkpoints/*")) and not any(tmp_path.glob("*export*"))


def test_the_weights_alone_cost_no_pass_over_the_optimizers_state(sound, tmp_path):
    name, folder = "optimizer.state.exp_avg.output_layer.weight", copy_of(sound, INDEX, tmp_path)
    chunks = pickle.loads((folder / INDEX).read_bytes()).storage_data
    [chunk] = [chunk for index, chunk in chunks.items() if index.fqn == name]
    with (folder / DIST / chunk.relative_path).open("r+b") as file:
        file.seek(chunk.offset)
        file.write(bytes(chunk.length))
    MegatronCheckpoint(folder).check_files()
    with pytest.raises(UserError, match="is damaged"):
        MegatronCheckpoint(folder, with_optimizer=True).check_files()


def test_flat_state_in_another_order_than_the_arguments_say_is_refused(unbroken, tmp_path):
    path = unbroken("llama").write(tmp_path, FLAT, release=18) / "common.pt"
    common = torch.load(path, weights_only=False)
    common["args"].transformer_impl = "transformer_engine"
    torch.save(common, path)
    with pytest.raises(UserError, match=r"master copy of .* is not the model's weight"):
        read_all(tmp_path)


class Touch:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


@pytest.mark.parametrize(("layout", "release"), [("", 20), ("", 18), (LEGACY, 20)])
def test_a_callable_that_a_pickle_names_is_never_called(layout, release, unbroken, tmp_path):
    (run := unbroken("llama")).write(tmp_path, layout, release, extra=Touch(tmp_path / "called"))
    run.assert_same_state(MegatronCheckpoint(tmp_path, with_optimizer=True))
    assert not (tmp_path / "called").exists()


def test_nor_is_one_in_the_index(sound, tmp_path):
    content = pickle.dumps(Touch(tmp_path / "called"))
    ((folder := copy_of(sound, INDEX, tmp_path)) / INDEX).write_bytes(content)
    with pytest.raises(UserError, match="is damaged"):
        read_all(folder)
    assert not (tmp_path / "called").exists()
    pickle.loads(content).close()
    assert (tmp_path / "called").exists()


def touch(folder, *files):
    for file in files:
        (folder / file).parent.mkdir(parents=True, exist_ok=True)
        (folder / file).touch()


@pytest.mark.parametrize(
    "file",
    [
        TRACKER,
        "iter_0000500/x",
        "mp_rank_00/x",
        "common.pt",
        "metadata.json",
        "release/mp_rank_00/x",
        "model.pt",
        "run/iter_0000500/.metadata",
    ],
)
@pytest.mark.parametrize("flag", ["--load", "--pretrained-checkpoint"])
def test_a_folder_with_anything_that_cant_be_read_is_an_error(flag, file, tmp_path):
    touch(tmp_path, file, "job.log")
    with pytest.raises(UserError, match=re.escape(str(tmp_path))):
        config_of(f"{flag} {tmp_path}")


def test_a_folder_with_only_logs_is_none(tmp_path):
    logs = (
        "job.log",
        "slurm-7.out",
        "progress.txt",
        "runs/events.out.tfevents.1",
        "wandb/run-1/x",
        "cache/x.npy",
    )
    touch(tmp_path, *logs)
    assert (
        "starts from random weights"
        in translated(f"--load {tmp_path} --data-cache-path {tmp_path}/cache").notices
    )


@pytest.mark.parametrize("name", ["msc://bucket/run", "'$CHECKPOINTS/run'", "file", "link"])
def test_a_load_that_cant_be_a_folder_here_is_an_error(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    touch(tmp_path, "file")
    (tmp_path / "link").symlink_to("unmounted")
    with pytest.raises(UserError, match=re.escape(name.strip("'"))):
        config_of(f"--load {name}")


def test_a_folder_that_cant_be_listed_is_not_taken_for_empty(tmp_path, monkeypatch):
    def scandir(path, real=os.scandir):
        if Path(path).name in ("closed", "lost+found"):
            raise PermissionError(13, "Permission denied", str(path))
        return real(path)

    monkeypatch.setattr(os, "scandir", scandir)  # Permissions don't bind root.
    (tmp_path / "lost+found").mkdir()
    config_of(f"--load {tmp_path}")
    (tmp_path / "closed").mkdir()
    with pytest.raises(UserError, match="closed: Permission denied"):
        config_of(f"--load {tmp_path}")
