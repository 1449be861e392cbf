"""An export gives transformers the ids, logits and generation settings of the run."""

import json
import os
import shutil
import subprocess
import sys
from pydoc_data.topics import topics

import pytest
import sentencepiece
import tokenizers
import torch
from tokenizers import normalizers, pre_tokenizers, processors

from megaloom import Config, UserError
from megaloom.cli import main
from megaloom.core.checkpoint import open_checkpoint
from megaloom.core.checkpoint.index import read_index, write_index
from megaloom.data import load_tokenizer
from megaloom.data.config import DataConfig
from megaloom.data.corpus.reader import Corpus
from megaloom.data.ingest.preprocess import preprocess
from megaloom.data.text_encoding import printable
from megaloom.data.tokenizers.tokenizer import train_bpe
from megaloom.training.config.checks import with_model_sizes
from megaloom.training.config.config_file import merge
from megaloom.training.inference.live import LiveModel
from megaloom.training.run.usage import usage_for_job
from tests.support.commands import in_turn, read_metrics
from tests.support.ranks import on_ranks
from tests.unit.huggingface import their_view
from tests.unit.huggingface.helpers import (
    config_from,
    edit_json,
    megaloom,
    our_logits,
    relative_error,
    tiny_llama,
)

PROSE = list(topics.values())[:12]
TEXTS = ["The class is defined in 1991.", " A list,  of 12 names\nCafe\u0301 😀 ", "x<sep>y"]
TINY = {"num_layers": 2, "hidden_size": 16, "num_heads": 2, "ffn_size": 16, "init_std": 0.3}
SAMPLING = {"pad_token_id": 1, "do_sample": True, "temperature": 0.5, "suppress_tokens": [7]}


def bpe(folder, begins=False, **config):
    """With `begins`, like Llama 3's. A prefix space and lower case are what no model's class would rebuild."""
    train_bpe(PROSE, 300).save(folder)
    backend = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    backend.normalizer, backend.pre_tokenizer = normalizers.Lowercase(), pre_tokenizers.ByteLevel(True)
    if begins:
        backend.add_special_tokens(["<s>"])
        backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 300)])
        config["bos_token"] = "<s>"
    backend.save(str(folder / "tokenizer.json"))
    edit_json(folder / "tokenizer_config.json", **config)
    return folder


def pieces(folder, kind, **config):
    """A folder with only a SentencePiece model: BPE as Llama's, or unigram as T5's."""
    as_llama = {
        "byte_fallback": True,
        "normalization_rule_name": "identity",
        "remove_extra_whitespaces": False,
    }
    options = as_llama if kind == "bpe" else {"pad_id": 0, "eos_id": 1, "unk_id": 2, "bos_id": -1}
    folder.mkdir()
    with (folder / ("tokenizer.model" if kind == "bpe" else "spiece.model")).open("wb") as file:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter("\n".join(PROSE).splitlines()),
            model_writer=file,
            model_type=kind,
            vocab_size=450,
            user_defined_symbols=["<sep>"],
            minloglevel=2,
            num_threads=1,
            **options,
        )
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return folder


def run_config(folder, tokenizer, model, *flags, **sections):
    folder.mkdir(exist_ok=True)
    (folder / "texts.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in PROSE))
    words = [
        "data",
        "preprocess",
        folder / "texts.jsonl",
        "--tokenizer",
        tokenizer,
        "--output",
        folder / "corpus",
    ]
    assert main([*map(str, words), *flags]) == 0
    data = {
        "paths": [str(folder / "corpus")],
        "tokenizer": str(tokenizer),
        "seq_length": 64,
        "split": "1,0,0",
    }
    train = {"steps": 1, "global_batch_size": 2, "precision": "fp32", "device": "cpu", "log_interval": 1}
    model = model if "init_from" in model else TINY | model
    return Config.from_dict(
        merge({"run_dir": folder / "run", "model": model, "data": data, "train": train}, sections)
    )


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """By name, the config of a run that has been exported to `out` beside it."""
    home = tmp_path_factory.mktemp("runs")
    plain = bpe(home / "plain", tokenizer_class="GPT2Tokenizer")
    extra = {"tokenizer_class": "TokenizersBackend", "extra_special_tokens": ["<s>"], "pad_token": "<absent>"}
    begins = bpe(home / "begins", begins=True, **extra)
    source = tiny_llama(vocab_size=301, eos_token_id=0)
    source.generation_config.update(eos_token_id=[0, 9], **SAMPLING)
    source.save_pretrained(bpe(home / "source", begins=True, tokenizer_class="LlamaTokenizer"))
    llama_pieces = pieces(home / "llama_pieces", "bpe", tokenizer_class="LlamaTokenizer")
    t5_pieces = pieces(home / "t5_pieces", "unigram", tokenizer_class="T5Tokenizer", extra_ids=20)
    plans = {
        "gpt": (plain, {"provider": "gpt"}),
        "bert": (plain, {"provider": "bert", "vocab_size": 310}),
        "begins": (begins, {"provider": "qwen3"}),
        "never began": (begins, {"provider": "mistral"}, "--no-bos"),
        "tuned": (home / "source", {"init_from": str(home / "source")}),
        "pieces": (llama_pieces, {"provider": "mixtral", "balance_loss_weight": 0.3, "top_k": 3}),
        "bare pieces": (llama_pieces / "tokenizer.model", {"provider": "llama"}),
        "t5": (t5_pieces, {"provider": "t5", "vocab_size": 480, "sentinels": 22, "tie_embeddings": False}),
    }
    configs = {name: run_config(home / f"{name} job", *plan) for name, plan in plans.items()}
    on_ranks(1, in_turn, *configs.values())
    (home / "source" / "generation_config.json").unlink()  # The run must not need it again.
    for config in configs.values():
        assert main(["export", str(config.run_dir), str(config.run_dir.with_name("out"))]) == 0
    return configs


def exported(config):
    return config.run_dir.with_name("out")


def check_views(runs, views):
    frames = {
        "bert": ([309], [308]),
        "begins": ([300], []),
        "tuned": ([300], []),
        "pieces": ([1], []),
        "t5": ([], [1]),
    }
    for name, config in runs.items():
        (before, after), view = frames.get(name, ([], [])), views[name]
        own = load_tokenizer(config.data.tokenizer)
        assert view["ids"] == [before + own.encode(text) + after for text in TEXTS], name
        assert not view["unloaded"], name
        assert len(view["vocabulary"]) == len(view["logits"][0][0]), name
        if name not in ("bert", "t5"):
            assert Corpus(config.data.paths[0]).document(0).tolist()[:-1] == before + own.encode(PROSE[0])
    bert, t5 = views["bert"], views["t5"]
    length = len(bert["ids"][0])
    assert (bert["mask"], bert["pair"]["token_type_ids"]) == (307, [0] * length + [1] * (length - 1))
    assert [t5["vocabulary"][f"<extra_id_{n}>"] for n in (0, 19, 20, 21)] == [469, 450, 479, 478]
    assert t5["pad"] == 0
    assert views["tuned"]["generation"] == SAMPLING | {"eos_token_id": [0, 9]}
    for name in ("gpt", "bert", "t5"):  # Their tokenizers' other outputs, such as segments, count too.
        tokens = torch.tensor(views[name]["ids"][:1])
        fields = {"decoder_tokens": tokens[:, 4:], "labels": tokens[:, 4:]} if name == "t5" else {}
        ours = our_logits(config_from(runs[name].run_dir), 1, tokens, fields)
        assert relative_error(ours, torch.tensor(views[name]["logits"])) < 1e-5, name


def test_transformers_gets_what_the_run_had(runs):
    check_views(runs, {name: their_view.view(exported(config), TEXTS) for name, config in runs.items()})


@pytest.mark.slow
def test_transformers_4_gets_it_too(runs, tmp_path):
    wanted = ["transformers==4.57.6", "huggingface_hub==0.36.*", "tokenizers==0.22.*"]
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--target", tmp_path, *wanted]
    if (installed := subprocess.run(pip, capture_output=True, text=True)).returncode:
        pytest.skip(f"pip can't install transformers 4.57.6: {installed.stderr.strip()[-200:]}")
    folders = {name: str(exported(config)) for name, config in runs.items()}
    environment = os.environ | {"PYTHONPATH": str(tmp_path), "HF_HUB_OFFLINE": "1"}

    def run(*words, given=""):
        done = subprocess.run(
            [sys.executable, *words], input=given, env=environment, capture_output=True, text=True
        )
        assert not done.returncode, done.stderr
        return json.loads(done.stdout)

    version, by_folder = run(their_view.__file__, given=json.dumps([list(folders.values()), TEXTS]))
    assert version == "4.57.6"
    check_views(runs, {name: by_folder[folder] for name, folder in folders.items()})
    for folder in folders.values():
        logits = (
            torch.tensor(view["logits"]) for view in (by_folder[folder], their_view.view(folder, TEXTS))
        )
        assert relative_error(*logits) < 1e-5, folder

    # A run's own folder is written by `Tokenizer.save`.
    code = "import sys, transformers as t; print([len(t.AutoTokenizer.from_pretrained(f)) for f in sys.argv[1:]])"
    kept = [runs[name].run_dir / "tokenizer" for name in ("bare pieces", "t5", "begins")]
    assert run("-c", code, *kept) == [450, 470, 302]


def test_we_read_an_export_as_the_run_read_its_tokenizer(runs):
    for name in ("pieces", "begins", "never began"):
        own, again = (load_tokenizer(spec) for spec in (runs[name].data.tokenizer, exported(runs[name])))
        assert again.encode_batch([*TEXTS, "</s>"]) == own.encode_batch([*TEXTS, "</s>"])
        assert again.begin == (() if name == "never began" else own.begin)


def test_the_balance_loss_is_the_runs(runs):
    from transformers import MixtralForCausalLM

    model, [row] = (
        MixtralForCausalLM.from_pretrained(exported(runs["pieces"])),
        read_metrics(runs["pieces"].run_dir),
    )
    assert model.config.router_aux_loss_coef == pytest.approx(0.1)
    for layer in model.model.layers:
        layer.mlp.gate.weight.data.zero_()  # Under an even router, our loss is 1.
    even = model(torch.arange(64)[None], output_router_logits=True).aux_loss.item()
    assert model.config.router_aux_loss_coef * even == pytest.approx(0.3)
    assert row["loss"] - row["loss/lm"] == pytest.approx(0.3 * row["loss/balance"])


def test_generate_prompts_a_run_as_transformers_prompts_its_export(runs, capsys):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    for name in ("begins", "never began"):
        tokenizer, model = (
            kind.from_pretrained(exported(runs[name])) for kind in (AutoTokenizer, AutoModelForCausalLM)
        )
        inputs = tokenizer("a", return_tensors="pt")
        new = model.generate(**inputs, max_new_tokens=6)[0, inputs.input_ids.shape[1] :]
        capsys.readouterr()
        output = megaloom(capsys, "generate", runs[name].run_dir, "--prompt", "a", "--max-new-tokens", 6)
        assert output == printable("a" + tokenizer.decode(new)) + "\n"


def forget_usage(run):
    """As an earlier release stored it."""
    for folder in (run / "checkpoints").glob("step*"):
        index = read_index(folder)
        del index.extras["usage"]
        for name in ("index.json", "index.crc32"):
            (folder / name).unlink()
        write_index(folder, index)


def test_a_run_that_recorded_nothing_is_judged_by_its_inputs(tmp_path, capsys):
    source = tiny_llama(vocab_size=301, eos_token_id=0)
    source.generation_config.update(**SAMPLING)
    source.save_pretrained(folder := bpe(tmp_path / "source", begins=True))
    config = run_config(tmp_path, folder, {"init_from": str(folder)}, "--no-bos")
    on_ranks(1, in_turn, config)
    forget_usage(config.run_dir)
    (tmp_path / "corpus.bin").unlink()
    assert main(["export", str(config.run_dir), str(tmp_path / "out")]) == 0
    assert "did not begin with <s>" in capsys.readouterr().err
    view = their_view.view(tmp_path / "out", TEXTS)
    assert view["ids"][0] == load_tokenizer(folder).encode(TEXTS[0])
    assert view["generation"] == SAMPLING | {"eos_token_id": 0}


def test_settings_go_on_through_resumes_and_runs_but_ids_of_another_tokenizer_do_not(runs, tmp_path, capsys):
    first = str(runs["tuned"].run_dir)
    same = run_config(tmp_path / "same", runs["tuned"].data.tokenizer, {"init_from": first})
    other = run_config(tmp_path / "other", "bytes", {"init_from": first})
    on_ranks(1, in_turn, same, same.updated(train={"steps": 2}), other)
    found = []
    for config in (same, other):
        megaloom(capsys, "export", config.run_dir, exported(config))
        found.append(json.loads((exported(config) / "generation_config.json").read_text()))
    assert found[0].items() >= (SAMPLING | {"eos_token_id": [0, 9]}).items()
    assert (found[1]["temperature"], found[1]["eos_token_id"]) == (0.5, 256)
    assert not {"pad_token_id", "suppress_tokens"} & found[1].keys()


def test_an_old_folders_settings_come_from_its_config(copy_of, tmp_path, capsys):
    folder = copy_of("gpt2")
    (folder / "generation_config.json").unlink()
    edit_json(folder / "config.json", do_sample=True, top_k=7, pad_token_id=3, resid_pdrop=0.25)
    megaloom(capsys, "export", folder, tmp_path / "out")
    config, generation = (
        json.loads((tmp_path / f"out/{n}config.json").read_text()) for n in ("", "generation_")
    )
    assert generation == {"do_sample": True, "top_k": 7, "pad_token_id": 3, "eos_token_id": 256}
    assert (config["pad_token_id"], config["resid_pdrop"], "top_k" in config) == (3, 0.25, False)


@pytest.mark.parametrize("is_qwens", [False, True])
def test_a_qwen2_export_warns_just_where_transformers_cuts_otherwise(tmp_path, capsys, is_qwens):
    from transformers import AutoTokenizer, PreTrainedTokenizerFast

    from tests.unit.huggingface.test_families import tiny

    tiny("Qwen2ForCausalLM").save_pretrained(folder := bpe(tmp_path / "source"))
    if is_qwens:
        AutoTokenizer.from_pretrained(folder).save_pretrained(folder)
    capsys.readouterr()
    assert main(["export", str(folder), str(tmp_path / "out")]) == 0
    assert ("Qwen's rules" not in capsys.readouterr().err) == is_qwens
    own = load_tokenizer(folder).encode_batch(TEXTS)
    assert (AutoTokenizer.from_pretrained(tmp_path / "out")(TEXTS).input_ids == own) == is_qwens
    assert PreTrainedTokenizerFast.from_pretrained(tmp_path / "out")(TEXTS).input_ids == own


@pytest.mark.parametrize("split_sentences", [False, True])
def test_each_document_begins_once_however_it_is_cut(tmp_path, monkeypatch, split_sentences):
    monkeypatch.setattr("megaloom.data.ingest.preprocess._BATCH_CHARACTERS", 700)
    monkeypatch.setattr(
        "megaloom.data.ingest.preprocess._encode_in_order", lambda all, encode, _: (encode(b) for b in all)
    )
    texts = ["a", "", PROSE[0], PROSE[1], "", "One. Two."]
    tokenizer = load_tokenizer("bytes")
    preprocess(texts, tokenizer, tmp_path / "corpus", eod=256, begin=(1, 2), split_sentences=split_sentences)
    corpus = Corpus(tmp_path / "corpus")
    documents = [corpus.document(number).tolist() for number in range(corpus.num_documents)]
    assert documents == [[1, 2, *text.encode(), 256] for text in texts if text]


def test_what_counts_as_a_begin_token(tmp_path):
    folder = bpe(tmp_path / "bpe", begins=True, cls_token="<s>")
    assert load_tokenizer(folder).begin == ()
    model = json.loads((folder / "tokenizer.json").read_text())["model"]
    (folder / "tokenizer.json").unlink()
    (folder / "vocab.json").write_text(json.dumps(model["vocab"]))
    (folder / "merges.txt").write_text("\n".join(map(" ".join, model["merges"])))
    edit_json(folder / "tokenizer_config.json", cls_token=None, bos_token="<|endoftext|>", add_bos_token=True)
    load_tokenizer(folder).save(tmp_path / "saved")
    assert load_tokenizer(folder).begin == load_tokenizer(tmp_path / "saved").begin == (0,)


def test_a_sentencepiece_folder_follows_its_class_or_is_refused(runs, tmp_path):
    from transformers import AutoTokenizer

    folder = shutil.copytree(runs["t5"].data.tokenizer, tmp_path / "t5")
    ours, theirs = load_tokenizer(folder), AutoTokenizer.from_pretrained(folder)
    assert {token: ours.token_id(token) for token in theirs.get_vocab()} == theirs.get_vocab()
    assert (ours.vocab_size, ours.decode([469, 1])) == (len(theirs), "<extra_id_0></s>")

    edit_json(folder / "tokenizer_config.json", tokenizer_class="XLMRobertaTokenizer")
    with pytest.raises(UserError, match=r"is for XLMRobertaTokenizer.*writes a tokenizer\.json"):
        load_tokenizer(folder)
    edit_json(folder / "tokenizer_config.json", tokenizer_class=None)
    (folder / "config.json").write_text('{"model_type": "t5"}')
    assert load_tokenizer(folder).token_id("<extra_id_0>") == 469
    (folder / "spiece.model").write_text("IQ== 0\nIg== 1\nIw== 2\n")
    with pytest.raises(UserError, match=r"is a tiktoken file.*tokenizer\.json"):
        load_tokenizer(folder)


def test_an_answer_that_ends_inside_a_character_holds_none_of_the_prompt(tmp_path):
    from transformers import AutoTokenizer

    folder = pieces(tmp_path / "llama", "bpe", tokenizer_class="LlamaTokenizer")
    AutoTokenizer.from_pretrained(folder).save_pretrained(tmp_path / "json")
    live = LiveModel(None, DataConfig(tokenizer=str(tmp_path / "json")), None)
    prompt, cat = (
        live.tokenizer.encode("猫猫"),
        [live.tokenizer.token_id(f"<0x{n:X}>") for n in "猫".encode()],
    )
    assert live.text_after(prompt, cat) == "猫"
    assert live.text_after(prompt, cat[:1]) == "\ufffd"


def test_tokens_added_to_a_saved_sentencepiece_model_are_not_passed_over(runs, tmp_path):
    from transformers import AutoTokenizer

    folder = shutil.copytree(exported(runs["pieces"]), tmp_path / "grown")
    (theirs := AutoTokenizer.from_pretrained(folder)).add_tokens(["<new>"], special_tokens=True)
    theirs.save_pretrained(folder)
    assert load_tokenizer(folder).token_id("<new>") == 450


@pytest.mark.parametrize(
    ("named", "vocab_size"), [("T5Tokenizer", 480), ("T5Tokenizer", None), ("XLMRoberta", None)]
)
def test_a_stored_run_keeps_the_plain_ids_of_its_sentencepiece_model(runs, tmp_path, named, vocab_size):
    folder = shutil.copytree(runs["t5"].data.tokenizer, tmp_path / "pieces")
    (folder / "tokenizer_config.json").write_text("{}")
    model = {"provider": "t5", "vocab_size": vocab_size, "sentinels": 10}
    unbroken = run_config(tmp_path, folder, model, train={"steps": 3})
    stored = unbroken.updated(run_dir=tmp_path / "stored")
    on_ranks(1, in_turn, unbroken, stored.updated(train={"stop_at_step": 1}))
    # An earlier release gave the same ids under any class, and stored the settings as they were.
    settings = json.dumps({"tokenizer_class": named}).encode()
    (folder / "tokenizer_config.json").write_bytes(settings)
    old = shutil.copytree(folder, tmp_path / "old" / "tokenizer")
    (old.parent / "index.crc32").touch()
    assert load_tokenizer(old).vocab_size == 450

    assert with_model_sizes(stored).model.vocab_size == (vocab_size or 460)
    on_ranks(1, in_turn, stored.updated(train={"stop_at_step": 2}), stored)
    first, second = ([row["loss"] for row in read_metrics(config.run_dir)] for config in (unbroken, stored))
    assert first == second and len(first) == 3


def generation_of(config, capsys):
    megaloom(capsys, "export", config.run_dir, exported(config))
    return json.loads((exported(config) / "generation_config.json").read_text())


def test_the_end_of_a_runs_documents_reaches_its_export_and_later_runs(runs, tmp_path, capsys):
    tokenizer = runs["begins"].data.tokenizer
    first = run_config(tmp_path / "first", tokenizer, {"provider": "llama"}, "--no-bos", "--eod-token", "<s>")
    on_ranks(1, in_turn, first)
    second = run_config(tmp_path / "second", tokenizer, {"init_from": str(first.run_dir)})
    on_ranks(1, in_turn, second)
    assert [generation_of(config, capsys)["eos_token_id"] for config in (first, second)] == [300, [0, 300]]


def test_corpora_that_begin_differently_are_named_and_the_trained_ones_decide(runs, capsys):
    [has], [lacks] = (runs[name].data.paths for name in ("begins", "never began"))
    model, data, tokenizer = (
        runs["begins"].model,
        runs["begins"].data,
        load_tokenizer(runs["begins"].data.tokenizer),
    )

    def outcome(checkpoint=None, **keys):
        usage = usage_for_job(model, data.model_copy(update=keys), tokenizer, checkpoint)
        return usage.begin, capsys.readouterr().err

    assert outcome(paths=[has]) == ([300], "")
    assert outcome(paths=[lacks, has], weights=[1, 0])[0] == []
    assert f"{lacks} lack <s>" in outcome(valid_paths=[lacks])[1]
    begin, warning = outcome(open_checkpoint(runs["never began"].run_dir), paths=[has, lacks])
    assert begin == [] and f"{has} begin with <s>" in warning
