"""Corpora, models and exports at URLs."""

import json
import pickle
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from megaloom import Config, UserError
from megaloom.cli import main
from megaloom.core import hub
from megaloom.core.checkpoint.stored_safetensors import tensors_in_store
from megaloom.core.stores.path import StorePath
from megaloom.data.corpus.reader import Corpus
from tests.support import proxy as faults
from tests.support.commands import write_corpus
from tests.support.s3 import client
from tests.unit.checkpoint.helpers import assert_identical
from tests.unit.stores.helpers import each_fails_once, job, keys_in, on_disk, state_of


def upload_corpus(prefix, url):
    for suffix in (".bin", ".idx"):
        client().put_file(f"{prefix}{suffix}", f"{url}{suffix}")
    return url


def test_a_stored_corpus_is_the_local_one_until_it_is_rewritten(proxy, tmp_path):
    local = Corpus(write_corpus(tmp_path / "corpus"))
    url = upload_corpus(tmp_path / "corpus", f"{proxy.bucket}/data/books.v1")
    proxy.rule = each_fails_once([faults.CUT_ANSWER, faults.THROTTLE])
    stored = pickle.loads(pickle.dumps(Corpus(f"{url}.bin")))
    assert stored.fingerprint == local.fingerprint
    proxy.reset()
    shutil.rmtree(next((tmp_path / "tmp").iterdir()))
    assert np.array_equal(stored.document(299), local.document(299))
    assert [size for request, size in proxy.sent if request.path.endswith(".bin")] == [
        local.document(299).nbytes
    ]

    client().pipe(f"{url}.bin", client().cat(f"{url}.bin")[::-1])
    with pytest.raises(UserError, match="rewritten or removed while it was being read"):
        stored.document(0)
    with pytest.raises(UserError, match=f"There is no corpus .* near it: {url}"):
        Corpus(f"{proxy.bucket}/data/book")
    client().rm_file(f"{url}.idx")
    with pytest.raises(UserError, match=r"books\.v1\.idx is missing"):
        Corpus(url)


def test_boxes_of_a_stored_safetensors_file_are_the_librarys(proxy, tmp_path):
    tensors = {"a": torch.randn(5, 7, 3).bfloat16(), "b": torch.arange(9), "scalar": torch.tensor(2.0)}
    save_file(tensors, tmp_path / "file", {"format": "pt"})
    client().pipe(url := f"{proxy.bucket}/file", content := (tmp_path / "file").read_bytes())
    stored = dict(tensors_in_store(StorePath(url)))
    for name, box in [("a", (slice(1, 4), slice(2, 5))), ("a", (slice(2, 2),)), ("b", ()), ("scalar", ())]:
        assert torch.equal(stored[name].read(box), tensors[name][box])
    for damaged in (content[:-1], b"version https://git-lfs"):
        client().pipe(url, damaged)
        with pytest.raises(UserError, match="not a whole safetensors file"):
            dict(tensors_in_store(StorePath(url)))


def test_an_export_between_urls_is_the_local_one_and_starts_a_run(config, proxy, tmp_path, capsys):
    config = config.updated(data={"tokenizer": "bytes"}, model={"vocab_size": 257})
    job(local := on_disk(config, tmp_path / "local"), 1)
    run, model = f"{proxy.bucket}/copied", f"{proxy.bucket}/model"
    client().put(f"{local.run_dir}/checkpoints/", f"{run}/checkpoints", recursive=True)
    assert main(["export", str(local.run_dir), str(tmp_path / "model")]) == 0
    assert main(["export", run, model]) == 0
    assert [request.path for request, _ in proxy.sent if request.method == "PUT"][-1].endswith("/config.json")
    assert {name: client().cat(f"{model}/{name}") for name in keys_in(model)} == {
        path.name: path.read_bytes() for path in (tmp_path / "model").iterdir()
    }
    assert main(["export", run, model]) and "not an empty folder" in capsys.readouterr().err
    assert main(["export", model, str(tmp_path / "again")]) == 0
    assert_identical(*(load_file(tmp_path / name / "model.safetensors") for name in ("again", "model")))


@pytest.mark.slow
def test_every_source_gives_from_a_url_what_it_gives_from_a_disk(config, proxy, tmp_path, capsys):
    config = config.updated(data={"tokenizer": "bytes"}, model={"vocab_size": 257})
    url = config.checkpoint.dir
    corpus = upload_corpus(config.data.paths[0], f"{proxy.bucket}/corpus")
    job(config := config.updated(data={"paths": [corpus]}), 2)
    job(local := on_disk(config, tmp_path / "local").updated(data={"paths": [tmp_path / "corpus"]}), 2)
    assert_identical(state_of(url), state_of(local.run_dir))
    model = f"{proxy.bucket}/model"
    assert main(["export", url, model, "--max-shard-size", "20KB"]) == 0

    states = []
    for number, source in enumerate((str(local.run_dir), url, f"{url}/step_00000002", model)):
        data = {"paths": [corpus], "seq_length": 16}
        sections = {
            "model": {"init_from": source},
            "data": data,
            "train": config.train.model_dump(exclude_unset=True),
        }
        job(tuned := Config.from_dict({"run_dir": tmp_path / str(number), **sections}), 1)
        assert (tuned.run_dir / "tokenizer/tokenizer.json").exists()
        states.append(state_of(tuned.run_dir))
        assert_identical(states[-1], states[0])

    job(on_disk(config, tmp_path / "taken"), 3, checkpoint={"resume_from": url})
    job(local, 3)
    assert_identical(state_of(tmp_path / "taken"), state_of(local.run_dir))

    shutil.rmtree(config.run_dir)
    (file := tmp_path / "run.yaml").write_text(config.to_yaml())
    outputs = []
    for words in (
        ["eval", str(file), "--json"],
        ["eval", str(file), "--json", "--weights", model],
        *(["generate", source, "--prompt", "a", "--max-new-tokens", "4"] for source in (url, model)),
    ):
        capsys.readouterr()
        assert main(words) == 0
        outputs.append(capsys.readouterr().out)
    assert (
        json.loads(outputs[0])["valid_loss"] == json.loads(outputs[1])["valid_loss"]
        and outputs[2] == outputs[3]
    )

    proxy.rule = lambda request: faults.DENY if request.path.endswith("failed/config.json") else None
    assert main(["export", url, f"{proxy.bucket}/failed"]) and not keys_in(f"{proxy.bucket}/failed")


def test_the_hubs_commits_come_from_the_store(config, proxy, monkeypatch):
    monkeypatch.setattr(hub, "_kept", {})
    client().pipe(f"{config.checkpoint.dir}/hub.json", b'{"org/words": "abc"}')
    proxy.reset()
    config.updated(data={"tokenizer": "bytes"})
    assert not proxy.sent
    config.updated(data={"tokenizer": "org/words"})
    assert hub.commits_of(["org/words"]) == {"org/words": "abc"}


def test_a_checkpoint_of_megatrons_is_never_an_empty_folder(config, proxy):
    client().pipe(f"{config.checkpoint.dir}/iter_0000005/common.pt", b"1")
    with pytest.raises(UserError, match="Megatron's own format, which is read only from a disk"):
        job(config)
    assert keys_in(proxy.bucket) == ["run/iter_0000005/common.pt"]
