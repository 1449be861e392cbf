"""Things that change under a run: its checkpoints, its corpus, its tokenizer and the file system."""

import errno
import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from tokenizers import Tokenizer, models, pre_tokenizers

from megaloom import Callback, Config, UserError, pretrain
from megaloom.cli import main
from megaloom.core.checkpoint import open_checkpoint, store
from megaloom.core.checkpoint.saver import Saver
from megaloom.data import load_tokenizer
from megaloom.data.corpus import writer as corpus_writer
from megaloom.data.corpus.reader import Corpus
from megaloom.tools.evaluate import with_weights
from megaloom.tools.show_data import show_step, step_samples
from tests.support.commands import read_metrics, write_config, write_corpus


def word_tokenizer(folder, words, **settings):
    folder.mkdir(exist_ok=True)
    vocab = {word: number for number, word in enumerate([*words.split(), "</s>"])}
    backend = Tokenizer(models.WordLevel(vocab, "</s>"))
    backend.pre_tokenizer = pre_tokenizers.Whitespace()
    backend.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder


@pytest.fixture
def config(tmp_path):
    sections = {"model": {"num_layers": 1}, "train": {"steps": 9, "global_batch_size": 2}}
    return Config.load(write_config(tmp_path, checkpoint={"interval": 1, "keep": None}, **sections))


def job(config, step, *callbacks, **sections):
    pretrain(
        config.updated(train={"stop_at_step": step}).updated(**sections), callbacks=callbacks, loggers=[]
    )


def contents(config):
    return {path: path.read_bytes() for path in config.run_dir.rglob("*") if path.is_file()}


def assert_refused(config, message, **sections):
    before = contents(config)
    with pytest.raises(UserError, match=message):
        job(config, 8, **sections)
    assert contents(config) == before


def shown(config, step):
    return [sample["tokens"] for sample in step_samples(config, step)]


class Crash(Callback):
    def before_step(self, run):
        if run.step == 2:
            raise RuntimeError("crash")


def test_a_run_whose_checkpoints_are_away_does_not_start_over(config, tmp_path):
    with pytest.raises(RuntimeError, match="crash"):
        job(config, 4, Crash())
    home = config.run_dir / "checkpoints"
    away = home.rename(tmp_path / "away")
    assert_refused(config, "saved step 1, but .* holds no checkpoint")
    home.symlink_to(tmp_path / "unmounted")
    assert_refused(config, "is a link to .*unmounted, which is not there")
    home.unlink()
    home.mkdir()
    assert_refused(config, "saved step 1")
    with pytest.raises(UserError, match=r"saved step 1, but .* --weights"):
        with_weights(config)

    job(config, 2, checkpoint={"resume_from": away})
    shutil.rmtree(home)
    assert_refused(config, "saved step 2", checkpoint={"resume_from": away})  # It is the requeued command.


def test_a_run_that_never_saved_starts_over_and_keeps_a_copy_of_its_rows(config, capsys):
    unsaved = {"save": False, "interval": None}
    job(config, 2, checkpoint=unsaved)
    rows = (config.run_dir / "metrics.jsonl").read_text()
    job(config, 1, checkpoint=unsaved)
    assert [path.read_text() for path in config.run_dir.glob("metrics.dropped.*")] == [rows]
    assert capsys.readouterr().err.count("has metrics but no checkpoint, so the run starts over") == 1


def test_a_missing_newest_checkpoint_is_named(config, capsys):
    job(config, 2)
    last = read_metrics(config.run_dir)[-1]
    shutil.rmtree(config.run_dir / "checkpoints/step_00000002")
    job(config, 2)
    assert "saved step 2, but" in capsys.readouterr().err
    assert [json.loads(path.read_text()) for path in config.run_dir.glob("metrics.dropped.*")] == [last]
    for inner in ("checkpoints", "checkpoints/step_00000001"):
        with pytest.raises(UserError, match="not a run's folder"):
            job(config, 2, run_dir=config.run_dir / inner)


def test_a_read_that_fails_is_tried_again_and_never_counts_as_damage(config, monkeypatch):
    job(config, 2)
    failures, real_open = [errno.EIO] * 4, Path.open

    def flaky_open(path, *args, **kwargs):
        if path.match("step_00000002/rank_*") and failures:
            raise OSError(failures.pop(), "Input/output error")
        return real_open(path, *args, **kwargs)

    monkeypatch.setattr(Path, "open", flaky_open)
    monkeypatch.setattr(store, "_RETRY_SECONDS", (0, 0))
    with pytest.raises(UserError, match=r"Input/output error.* not passed over"):
        job(config, 3)
    job(config, 3)
    assert not failures and sorted(os.listdir(config.run_dir / "checkpoints")) == [
        f"step_0000000{step}" for step in (1, 2, 3)
    ]


def test_the_data_history_follows_the_checkpoints(config, tmp_path):
    job(config, 3)
    first = shown(config, 2)
    job(config, 2, seed=7, checkpoint={"resume_from": 1})
    assert shown(config, 2) != first
    job(config, 4, checkpoint={"resume_from": 3})
    assert shown(config, 2) == first
    fork = config.updated(run_dir=tmp_path / "fork", seed=8, checkpoint={"resume_from": config.run_dir})
    job(fork, 5)
    assert shown(fork, 2) == first

    (fork.run_dir / "data_history.jsonl").unlink()
    with pytest.raises(UserError, match="does not say what step 2 read"):
        shown(fork, 2)


@pytest.mark.parametrize("order", ["stream", "megatron"])
def test_a_corpus_that_changed_between_jobs_is_named(config, tmp_path, capsys, order):
    config = config.updated(data={"order": order})
    job(config, 1)
    write_corpus(tmp_path / "corpus", documents=200)
    with pytest.raises(UserError, match="no longer the corpus that step 1 read"):
        shown(config, 1)
    if order == "megatron":
        assert_refused(config, "corpus has changed since step 1")
    else:
        job(config, 2)
        assert "corpus has changed since step 1" in capsys.readouterr().err


def test_a_held_out_corpus_that_changed_is_named_and_hides_no_samples(config, tmp_path, capsys):
    config = config.updated(data={"valid_paths": [write_corpus(tmp_path / "held")], "split": "95,0,5"})
    job(config, 1)
    first = shown(config, 1)
    write_corpus(tmp_path / "held", documents=200)
    job(config, 2)
    assert "held has changed since step 1, so its losses" in capsys.readouterr().err
    assert shown(config, 1) == first


def save(prefix, documents):
    with corpus_writer.write_corpus(prefix, np.dtype("<u2")) as writer:
        for document in documents:
            writer.add_document(document)


@pytest.mark.parametrize("change", ["replaced", "copied over", "touched"])
def test_an_open_corpus_is_read_as_it_was_or_refused(tmp_path, change):
    save(tmp_path / "c", [[1], [2, 3]])
    save(tmp_path / "other", [[4, 5], [6]])
    corpus = Corpus(tmp_path / "c")
    assert corpus.document(1).tolist() == [2, 3]
    act = {"replaced": os.replace, "copied over": shutil.copyfile, "touched": lambda *_: None}[change]
    for end in ("bin", "idx"):
        act(tmp_path / f"other.{end}", tmp_path / f"c.{end}")
        os.utime(tmp_path / f"c.{end}", (1, 1))
    if change == "touched":
        assert corpus.document(1).tolist() == [2, 3]
        return
    for read in (corpus.index, lambda: corpus.read(0, 3)):
        with pytest.raises(UserError, match=r"c\.(bin|idx) was rewritten"):
            read()


def test_a_run_keeps_its_tokenizer_and_takes_another_only_with_the_same_ids(config, tmp_path, capsys):
    config = config.updated(data={"tokenizer": word_tokenizer(tmp_path / "words", "x y")})

    def saved():
        tokenizer = load_tokenizer(open_checkpoint(config.run_dir).tokenizer_folder)
        return tokenizer.encode("x y z"), tokenizer.eod

    job(config, 1)
    job(config, 2)
    assert "warning" not in capsys.readouterr().err
    for step, (words, settings) in enumerate([("y x", {}), ("x y", {"eos_token": "y"})], 3):
        word_tokenizer(tmp_path / "words", words, **settings)
        job(config, step)
        assert saved() == ([0, 1, 2], 2) and "keeps its checkpoint's" in capsys.readouterr().err

    other = word_tokenizer(tmp_path / "other", "y x")
    assert_refused(config, "has 'y' as id 0, where the run's tokenizer has 'x'", data={"tokenizer": other})
    grown = Tokenizer.from_file(str(tmp_path / "words/tokenizer.json"))
    grown.add_tokens(["z"])
    grown.save(str(other / "tokenizer.json"))
    job(config, 5, data={"tokenizer": other})
    assert saved() == ([0, 1, 3], 2)


def test_a_tokenizer_that_the_run_does_not_take_cannot_refuse_it(config, tmp_path, capsys):
    save(tmp_path / "c", [[0, 1, 2]] * 400)
    words = word_tokenizer(tmp_path / "words", "x y")
    config = config.updated(data={"paths": [tmp_path / "c"], "tokenizer": words, "eod_mask_loss": True})
    job(config, 3, run_dir=tmp_path / "unbroken")
    job(config, 1)
    word_tokenizer(words, "x y", eos_token="y")  # No document ends with that.
    job(config, 2)
    shutil.rmtree(words)
    job(config, 3)
    assert capsys.readouterr().err.count("keeps its checkpoint's") == 2
    assert read_metrics(config.run_dir)[-1]["loss"] == read_metrics(tmp_path / "unbroken")[-1]["loss"]
    assert_refused(config, "There is no tokenizer at", checkpoint={"resume": False})


def test_conversations_go_on_under_the_kept_tokenizer_and_template(config, tmp_path, capsys):
    turns = [{"role": "user", "content": "x"}, {"role": "assistant", "content": "y"}]
    (tmp_path / "chat.jsonl").write_text(json.dumps({"messages": turns}))
    template = "{% for m in messages %}{{ m.content }} </s> {% endfor %}"
    added = {"added_tokens_decoder": {"2": {"content": "</s>", "special": True}}}
    folder = word_tokenizer(tmp_path / "words", "x y", chat_template=template, **added)
    config = config.updated(data={"paths": [], "conversations": tmp_path / "chat.jsonl", "tokenizer": folder})
    job(config, 1)
    first, text = shown(config, 1), list(show_step(config, 1, as_json=False))
    word_tokenizer(folder, "y x", chat_template=f"x {template}", **added)
    job(config, 2)
    assert list(open_checkpoint(config.run_dir).extras["data"]["packings"].values()) == [4]
    assert shown(config, 1) == first and list(show_step(config, 1, as_json=False)) == text
    assert load_tokenizer(with_weights(config).data.tokenizer).encode("x y") == [0, 1]
    assert "no longer pack" not in capsys.readouterr().err

    (tmp_path / "chat.jsonl").write_text(json.dumps({"messages": 2 * turns}))
    job(config, 3)
    assert "no longer pack into the same samples" in capsys.readouterr().err
    assert shown(config, 3) != first
    with pytest.raises(UserError, match="no longer gives the samples that step 2 read"):
        shown(config, 2)


def test_a_users_tokenizer_in_a_new_runs_folder_is_copied_first(config):
    config.run_dir.mkdir()
    word_tokenizer(config.run_dir / "tokenizer", "x y")
    job(config, 1, data={"tokenizer": "bytes"}, model={"vocab_size": 257})
    assert load_tokenizer(config.run_dir / "tokenizer.given").encode("y") == [1]


def test_a_broken_link_to_a_tokenizers_settings_is_not_absence(tmp_path):
    settings = word_tokenizer(tmp_path, "x y") / "tokenizer_config.json"
    settings.unlink()
    settings.symlink_to("../blobs/1")
    with pytest.raises(UserError, match=r"tokenizer_config\.json is a link to"):
        load_tokenizer(tmp_path)


@pytest.mark.parametrize(
    ("path", "problem"),
    [
        ("s3:/bucket/run", "names a remote store"),
        (Path("s3://bucket/run"), "names a remote store"),
        ("simplecache::s3://bucket/run", "names a remote store"),
        ("me@login:/scratch/run", "names a remote store"),
        ("runs/${SLURM_JOB_ID}", "variables are not expanded"),
        ("~no-such-user/run", "no user here"),
    ],
)
def test_a_path_that_cannot_mean_a_local_folder_is_refused(tmp_path, monkeypatch, capsys, path, problem):
    monkeypatch.chdir(tmp_path)
    for use in (
        lambda: Config.from_dict({"run_dir": path}),
        lambda: Config.from_dict({"checkpoint": {"resume_from": path}}),
        lambda: Config.from_dict({"checkpoint": {"dir": path}}),
        lambda: Config.from_dict({"data": {"conversations": "chat.jsonl", "cache_dir": path}}),
        lambda: save(path, [[1]]),
        lambda: load_tokenizer("bytes").save(path),
        lambda: Saver(path, None, None, None),
    ):
        with pytest.raises(UserError, match=problem):
            use()
    assert main(["export", "run", str(path)]) and problem in capsys.readouterr().err
    assert not os.listdir()


def test_a_stored_run_with_an_odd_name_still_opens(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("s3:/bucket/run").mkdir(parents=True)
    assert Config.from_dict({"run_dir": "s3:/bucket/run"}).updated(seed=1).run_dir.is_dir()
    for path, message in [("s3://bucket/run", "give s3:/bucket/run"), ("", "run_dir is empty")]:
        with pytest.raises(UserError, match=message):
            Config.from_dict({"run_dir": path})


def test_nothing_of_the_users_in_a_run_folder_is_erased(config):
    config = config.updated(model={"vocab_size": 257}, data={"tokenizer": "bytes"}, checkpoint={"keep": 1})
    job(config, 1)
    for name in ("checkpoints/step_00000001/notes.txt", "tokenizer/tokenizer_config.json", "config.yaml"):
        with (config.run_dir / name).open("a") as file:
            file.write("# mine\n")
    job(config, 3)
    job(config, 4)
    kept = {
        path.relative_to(config.run_dir).parts[0]
        for path, content in contents(config).items()
        if b"# mine" in content
    }
    assert kept == {"checkpoints", "tokenizer.given", "config.given.yaml"}
    assert list(store.saved_steps(config.run_dir / "checkpoints")) == [4, 1]
    assert len(list(config.run_dir.glob("*.given*"))) == 2


def test_a_run_keeps_its_tokenizer_through_a_job_that_names_none(config, tmp_path):
    config = config.updated(model={"vocab_size": 257})
    job(config, 1, data={"tokenizer": "bytes"})
    job(config, 2)
    assert_refused(
        config,
        "where the run's tokenizer has",
        data={"tokenizer": str(word_tokenizer(tmp_path / "words", "a b"))},
    )


def test_a_damaged_status_is_no_fresh_start(config):
    job(config, 2)
    shutil.rmtree(config.run_dir / "checkpoints")
    (config.run_dir / "status.json").write_bytes(b"")
    assert_refused(config, "won't start over")
