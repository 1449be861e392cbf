"""Losses over two models give the same steps under every layout."""

import pytest
import torch

from megaloom.data.corpus.mock import MOCK
from tests.support.runs import assert_same_steps, train
from tests.support.tiny import global_batch, tiny_config
from tests.unit.huggingface.helpers import saved, tiny_gpt2, tiny_llama
from tests.unit.training import test_sparse_and_long as sweep

SP, ZERO3 = {"sequence_parallel": True}, {"data_parallel": "zero3"}
EXPERTS = {"num_experts": 4, "top_k": 2, "balance_loss_weight": 0.01}
PACKED = {"reset_attention_mask": True, "reset_position_ids": True}


def paired_batch(step, config):
    """Rows of none to three pairs. Each document's first label belongs to its prompt."""
    batch = global_batch(step, config)
    size, length = batch["tokens"].shape
    documents = torch.stack([torch.arange(length) // (2, 3, 6, 12)[(step + row) % 4] for row in range(size)])
    positions = torch.arange(length) - (documents[:, :, None] > documents[:, None]).sum(2)
    answers = documents.masked_fill((positions == 0) | (documents[:, -1:] == 0), -1)
    fields = {"document_ids": documents, "position_ids": positions, "loss_mask": (answers >= 0).float()}
    return batch | fields | {"answer_ids": answers}


def check(ranks, parallel, loss, model=(), batches=global_batch, **train_keys):
    data = PACKED | ({"preferences": MOCK, "eod_token": 0} if "preference" in loss else {})
    keys = {"steps": 2, "global_batch_size": 4, "micro_batch_size": 1, **loss}
    config = tiny_config(model={"num_layers": 3, "init_std": 0.2, **dict(model)}, data=data, train=keys)
    expected = train(config.updated(train={"micro_batch_size": 2}), 1, batches)
    assert expected[0].grad_norm > 0
    assert_same_steps(
        train(config.updated(parallel=parallel, train=train_keys), ranks, batches), expected, 1e-10
    )


def slow(*values, id):
    return pytest.param(*values, marks=pytest.mark.slow, id=id)


@pytest.mark.parametrize(
    ("ranks", "parallel", "loss", "model"),
    [
        pytest.param(4, {"cp": 2, "pp": 2, "schedule": "zero_bubble"}, "dpo", {}, id="cp-zero-bubble"),
        slow(
            4, {"tp": 2, **SP, **ZERO3}, "ipo", {"head_bias": True, "tie_embeddings": False}, id="tp-sp-zero3"
        ),
        slow(4, {"pp": 2, "schedule": "zbv", **ZERO3}, "dpo", {}, id="zbv-zero3"),
        slow(2, {"ep": 2, "data_parallel": "fast_ddp"}, "simpo", EXPERTS, id="ep-fast-ddp"),
        slow(2, {"ep": 2, "overlap_ep": True, "keep_gathered": True, **ZERO3}, "dpo", EXPERTS, id="by-turns"),
    ],
)
def test_preferences(ranks, parallel, loss, model):
    section = {"loss": loss} | ({} if loss == "simpo" else {"reference": MOCK})
    check(ranks, parallel, {"preference": section}, model, paired_batch)


@pytest.mark.slow
def test_compiled_blocks_serve_both_models():
    check(2, {"pp": 2}, {"preference": {"reference": MOCK}}, {}, paired_batch, compile=True)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("ranks", "parallel", "train_keys"),
    [
        pytest.param(4, {"tp": 2, "pp": 2}, {"recompute": "full"}, id="tp-pp"),
        pytest.param(4, {"pp": 2, "vpp": 2, **ZERO3}, {"recompute": "full"}, id="zero3"),
        pytest.param(1, {}, {"compile": True}, id="compiled"),
    ],
)
def test_adapters_against_the_model_without_them(ranks, parallel, train_keys, tmp_path):
    source = saved(tiny_llama(), tmp_path)
    config = tiny_config().from_dict(
        {
            "model": {"init_from": str(source), "lora": {"rank": 2}},
            "data": {"preferences": MOCK, "seq_length": 12},
            "train": {"steps": 2, "global_batch_size": 4, "precision": "fp64", "preference": {"beta": 0.5}},
            "optimizer": {"eps": 1e-3},
        }
    )
    expected = train(config, 1, paired_batch)
    assert abs(expected[0].losses["margin"]) > 0.01
    ours = train(config.updated(parallel=parallel, train=train_keys), ranks, paired_batch)
    assert_same_steps(ours, expected, 1e-10)


@pytest.mark.parametrize(
    ("ranks", "parallel", "model"),
    [
        pytest.param(4, {"tp": 2, "pp": 2, **SP}, {}, id="tp-sp-pp"),
        slow(4, {"pp": 2, "vpp": 2, **ZERO3}, {"mtp_depth": 1}, id="interleaved-zero3-mtp"),
        slow(4, {"cp": 2, "ep": 2}, EXPERTS, id="cp-and-experts-in-the-student"),
        slow(4, {"tp": 4}, {"vocab_size": 5}, id="a-rank-with-no-vocabulary"),
    ],
)
def test_distillation_from_another_family(ranks, parallel, model, tmp_path):
    tiny_gpt2(n_embd=32, n_layer=2, n_inner=48).save_pretrained(tmp_path)
    check(ranks, parallel, {"distill": {"teacher": tmp_path, "weight": 0.6, "temperature": 2.0}}, model)


@pytest.mark.slow
@pytest.mark.parametrize("case", sweep.CASES, ids=sweep.name_of)
def test_the_sweep_over_layouts(case):
    """Its cases take the two losses by turns."""
    config = tiny_config(**sweep.sections_of(case))
    if sweep.CASES.index(case) % 2:
        config = config.updated(train={"distill": {"teacher": MOCK, "weight": 0.5}})
    else:
        config = config.updated(
            train={"preference": {"reference": MOCK}}, data={"preferences": MOCK, "eod_token": 0}
        )
    config = config.updated(model={"init_std": 0.2, "num_layers": 3}, train={"steps": 1})
    alone = config.model_copy(update={"parallel": type(config.parallel)()})
    assert_same_steps(
        train(config, sweep.ranks_for(case), paired_batch), train(alone, 1, paired_batch), 1e-10
    )
