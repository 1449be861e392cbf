"""What callbacks ask of the model, against transformers, and that asking changes nothing."""

import numpy as np
import pytest
import torch

from megaloom import Callback, UserError, pretrain
from megaloom.data.corpus import mock
from megaloom.models import Attention, LlamaProvider
from megaloom.tools.verify.logical import local_weights
from megaloom.training.inference.passes import evaluating
from tests.support.ranks import on_ranks
from tests.support.runs import assemble
from tests.support.tiny import VOCAB, tiny_config
from tests.unit.huggingface.helpers import config_from

SP, ZERO3 = {"sequence_parallel": True}, {"data_parallel": "zero3"}
MOCK = {"paths": [mock.MOCK]}
EXPERTS = {"num_experts": 4, "top_k": 2, "balance_loss_weight": 0.01, "router_bias_rate": 0.01}


def ragged(vocab, lengths=(9, 1, 4, 12, 4, 2, 7)):
    generator = torch.Generator().manual_seed(3)
    return [torch.randint(vocab, (length,), generator=generator).tolist() for length in lengths]


class Asking(Callback):
    def __init__(self, asks=True):
        self.asks, self.answers = asks, []

    def ask(self, run):
        if self.asks:
            prompts = ragged(run.config.model.vocab_size)
            sampled = run.generate(prompts, 3, temperature=1.5, top_p=0.9, stop_at=range(9), batch_size=2)
            self.answers.append((run.log_probs(prompts), run.generate(prompts, 3, stop_at=[]), sampled))

    on_start = ask

    def after_step(self, run):
        if run.step == 1:
            self.ask(run)

    def on_end(self, run):
        self.weights, passes = local_weights(run._model.trainer), run._model.trainer.passes
        with evaluating(run.stages.values()):
            self.uses_cache = self.asks and passes.can_use_cache()


def asked(config, asks=True):
    callback = Asking(asks)
    row = pretrain(config, callbacks=[callback], loggers=[])
    return callback.answers, callback.weights, row["loss"], callback.uses_cache


def run_config(folder, provider=None, model=None, data=None, **sections):
    train = {"steps": 2, "global_batch_size": 4, "micro_batch_size": 1} | sections.pop("train", {})
    model = {"num_layers": 4, "init_std": 0.3, "max_positions": 16} | (model or {})
    sections |= {"run_dir": folder, "checkpoint": {"save": False}, "data": MOCK | (data or {})}
    return tiny_config(provider, model=model, train=train, **sections)


def assert_same_answers(ours, expected):
    for (log_probs, *texts), (right, *right_texts) in zip(ours, expected, strict=True):
        torch.testing.assert_close(log_probs, right, atol=1e-10, rtol=0)
        assert texts == right_texts


def as_transformers(config):
    answers = asked(config)[0]
    return answers[0]


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_scores_and_greedy_tokens_are_those_of_transformers(family, tmp_path):
    from tests.unit.huggingface import helpers

    model = getattr(helpers, f"tiny_{family}")()
    config = config_from(helpers.saved(model, tmp_path / "model"), run_dir=tmp_path / "run", data=MOCK)
    config = config.updated(train={"steps": 1}, checkpoint={"save": False})
    [(log_probs, greedy, _)] = on_ranks(1, as_transformers, config)
    assert log_probs.shape == (7, 11) and log_probs.dtype == torch.float32
    for prompt, ours, new in zip(ragged(model.config.vocab_size), log_probs, greedy, strict=True):
        logits = model(torch.tensor([prompt + new])).logits[0]
        theirs = logits.log_softmax(1)[range(len(prompt) - 1), prompt[1:]]
        torch.testing.assert_close(ours[: len(theirs)], theirs, atol=1e-5, rtol=1e-5)
        assert not ours[len(theirs) :].any()
        assert new == logits[len(prompt) - 1 : -1, :257].argmax(1).tolist()  # The tokenizer has no more.


def slow(*values, id):
    return pytest.param(*values, marks=pytest.mark.slow, id=id)


@pytest.mark.parametrize(
    ("ranks", "model", "parallel"),
    [
        pytest.param(2, {}, {"pp": 2}, id="pp"),
        slow(4, {}, {"tp": 2, "pp": 2, **SP}, id="tp-sp-pp"),
        slow(4, EXPERTS, {"ep": 2, "pp": 2, **ZERO3}, id="ep-pp-zero3"),
        slow(4, EXPERTS | {"mtp_depth": 1}, {"tp": 2, "ep": 2, "cp": 2}, id="tp-ep-cp-mtp"),
        slow(4, {"provider": "gpt"}, {"pp": 2, "vpp": 2}, id="interleaved-dp"),
        slow(2, EXPERTS, {"pp": 2, "schedule": "dualpipe_v"}, id="dualpipe"),
        slow(
            2,
            {"lora": {"rank": 2}, "sliding_window": 3},
            {"tp": 2, "overlap_tp": True, **SP},
            id="lora-overlap",
        ),
        slow(4, {"vocab_size": 9}, {"tp": 4}, id="a-rank-with-no-vocabulary"),
    ],
)
def test_every_layout_gives_the_same_answers(ranks, model, parallel, tmp_path):
    [(expected, *_)] = on_ranks(1, asked, run_config(tmp_path / "one", model=model))
    for answers, _, _, uses_cache in on_ranks(
        ranks, asked, run_config(tmp_path, model=model, parallel=parallel)
    ):
        assert_same_answers(answers, expected)
        assert uses_cache
    assert expected[0][2] != expected[1][2]
    for new in expected[0][2]:
        assert all(token >= 9 for token in new[:-1]) and (len(new) == 3 or new[-1] < 9)


@pytest.mark.parametrize(
    ("ranks", "parallel", "train"),
    [
        pytest.param(1, {}, {"precision": "fp32"}, id="one"),
        slow(2, {"ep": 2}, {"precision": "bf16"}, id="zero1-bf16"),
        slow(4, {"pp": 2, **ZERO3}, {"recompute": "full"}, id="zero3-pp"),
        slow(1, {}, {"precision": "fp8"}, id="fp8"),
    ],
)
def test_asking_changes_no_bit_of_the_run(ranks, parallel, train, tmp_path):
    model = EXPERTS | {"hidden_dropout": 0.1, "attention_dropout": 0.1, "hidden_size": 32, "ffn_size": 32}
    runs = [
        on_ranks(
            ranks, asked, run_config(tmp_path / str(asks), None, model, parallel=parallel, train=train), asks
        )
        for asks in (True, False)
    ]
    ours, theirs = (assemble([rank[1] for rank in run]) for run in runs)
    assert runs[0][0][2] == runs[1][0][2] and all(ours[name].equal(theirs[name]) for name in theirs)


class Shifting(Attention):
    """It looks at the token before, where the cache can't see, and fails on a single one."""

    def forward(self, hidden, microbatch):
        rows = hidden.view(*microbatch.shape, -1)
        before = torch.cat([rows[:, :1] * 0, rows[:, :-1]], 1) + 0 * rows[:, 1:2].view_as(rows[:, :1])
        return super().forward(hidden + before.flatten(0, 1), microbatch)


class WithShift(LlamaProvider):
    def build_attention(self, layer):
        return Shifting(layer) if layer.index == 0 else super().build_attention(layer)


@pytest.mark.slow
def test_a_layer_that_the_cache_cannot_serve_runs_whole_passes_in_a_pipeline(tmp_path):
    [(expected, *_)] = on_ranks(1, asked, run_config(tmp_path / "one", WithShift()))
    for answers, _, _, uses_cache in on_ranks(
        2, asked, run_config(tmp_path, WithShift(), parallel={"pp": 2})
    ):
        assert_same_answers(answers, expected)
        assert not uses_cache


class Misusing(Callback):
    def on_start(self, run):
        calls = {
            "must be sequences of token ids": lambda: run.log_probs(torch.zeros(2, 3)),
            "token id 37, but model.vocab_size=37": lambda: run.log_probs([[1, VOCAB]]),
            "token id -100": lambda: run.log_probs([[1, -100]]),
            r"prompts\[1\] is empty": lambda: run.generate([[1], []]),
            "17 tokens, but the model has 16 positions": lambda: run.generate([[1] * 17]),
            "no data.tokenizer": lambda: run.generate(["a"]),
            "must be a list": lambda: run.generate("a"),
            "temperature=-1": lambda: run.generate([[1]], temperature=-1),
            "top_p does nothing": lambda: run.generate([[1]], top_p=0.5),
            "top_p=None": lambda: run.generate([[1]], top_p=None),
            "list of token ids below": lambda: run.generate([[1]], stop_at=[VOCAB]),
            "different stop_at": lambda: run.generate([[1]], stop_at=[run.rank]),
            "different tokens": lambda: run.log_probs([[1, run.rank]]),
        }
        for words, call in calls.items():
            with pytest.raises(UserError, match=words):
                call()
        assert run.generate([]) == [] and run.log_probs([]).shape == (0, 0)
        assert run.log_probs([[1] * 17]).shape == (1, 16)
        assert [*map(len, run.generate([[1] * 16, [1] * 14, [1]], 5, stop_at=[]))] == [1, 3, 5]
        again, other = (run.generate([[1]] * 2, 8, temperature=9.0, seed=n // 2) for n in (0, 2))
        assert (
            again == run.generate([[1]] * 2, 8, temperature=9.0, seed=np.int64(0)) != other
            and again[0] != again[1]
        )


def misuse(config):
    pretrain(config, callbacks=[Misusing()], loggers=[])


def test_bad_arguments_are_refused_on_every_rank(tmp_path):
    on_ranks(2, misuse, run_config(tmp_path, model={"provider": "gpt"}, train={"steps": 1}))
