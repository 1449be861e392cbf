import itertools

import pytest

from megaloom import UserError
from megaloom.models import LlamaProvider
from megaloom.models.building import parameter_shapes
from megaloom.tools.verify.on_cuda import _Verification
from megaloom.tools.verify.trial import make_trial
from megaloom.training.datasets import open_datasets
from tests.unit.verify.helpers import small_config

BIG = {"num_layers": 96, "hidden_size": 12288, "num_heads": 96, "vocab_size": 50257}


def big_config(provider=None, model=None, **parallel):
    return small_config(
        provider,
        model=BIG | (model or {}),
        parallel=parallel,
        data={"seq_length": 6144, "paths": ["no/such/corpus"]},
        train={"global_batch_size": 1536},
    )


@pytest.mark.parametrize(("tp", "pp", "kv_heads"), list(itertools.product((1, 3, 8), (1, 7), (1, 8, 96))))
def test_a_large_run_keeps_each_kind_of_parallelism_and_attention(tp, pp, kv_heads, tmp_path):
    config = big_config(model={"num_kv_heads": kv_heads}, tp=tp, pp=pp, vpp=3 if pp > 1 else 1)
    trial = make_trial(config, None, tmp_path, on_cpu=True)
    layout, model = trial.config.parallel.layout(trial.ranks), trial.config.model
    assert trial.ranks <= 8 and layout.dp > 1
    assert (layout.tp > 1, layout.pp > 1, layout.vpp > 1) == (tp > 1, pp > 1, pp > 1)
    assert (model.num_kv_heads < model.num_heads) == (kv_heads < 96)
    assert model.num_layers > layout.pp * layout.vpp or pp == 1
    assert max(max(shape) for shape in parameter_shapes(model).values()) < 1000
    assert f"model.hidden_size=12288→{model.hidden_size}" in trial.changes[0]


def test_experts_keep_their_kinds_and_lose_what_depends_on_the_layout(tmp_path):
    sparse = {"num_experts": 256, "top_k": 8, "dense_layers": [0, 1, 2, 50], "shared_ffn_size": 2048}
    routing = {"capacity_factor": 1.25, "balance_loss_scope": "microbatch"}
    config = big_config(model=sparse | routing, tp=4, pp=4, cp=4, ep=64, expert_tp=1, schedule="zbv")
    trial = make_trial(config, None, tmp_path, on_cpu=True)
    layout, model = trial.config.parallel.layout(trial.ranks), trial.config.model
    assert trial.ranks == 16 and min(layout.tp, layout.pp, layout.cp, layout.ep, layout.dp) > 1
    assert layout.ep < model.num_experts <= 16 and 0 < model.shared_ffn_size < 100
    assert 0 < len(model.dense_layers) < model.num_layers
    assert "capacity_factor=1.25→null, model.balance_loss_scope=microbatch→sequence" in trial.changes[1]


def test_a_small_run_is_left_as_it_is(tmp_path):
    config = small_config(parallel={"tp": 4, "pp": 2, "layers_per_stage": [1, 2]})
    trial = make_trial(config, 8, tmp_path, on_cpu=True)
    assert trial.changes == ("The tokens are made up, since data.paths is empty.",)
    assert trial.config.parallel.layers_per_stage == [1, 2] and trial.config.model.hidden_size == 16


def test_too_few_ranks_for_every_kind_are_refused(tmp_path):
    with pytest.raises(UserError, match=r"keeps tp, pp can't run on 2 ranks. Use a multiple of 4"):
        make_trial(big_config(tp=8, pp=8), 2, tmp_path, on_cpu=True)


def test_a_layout_that_training_would_refuse_is_not_shrunk_into_one_that_works(tmp_path):
    with pytest.raises(UserError, match=r"parallel.tp=64 does not divide"):
        make_trial(big_config(tp=64), None, tmp_path, on_cpu=True)


class Windowed(LlamaProvider):
    window: int = 4096

    def shrink(self, changes):
        return changes | {"window": 8, "num_layers": 6}


def test_a_provider_says_how_it_shrinks(tmp_path):
    trial = make_trial(big_config(Windowed(), {"dropout": 0.1}), None, tmp_path, on_cpu=True)
    model = trial.config.model
    assert (model.window, model.num_layers, model.hidden_dropout) == (8, 6, 0)
    assert "model.window=4096→8" in trial.changes[0] and "model.dropout=0.1→0.0" in trial.changes[1]


@pytest.mark.parametrize("tp", [1, 3, 8])
@pytest.mark.parametrize("model", [{}, {"mask_share": 0.5, "mean_span": 1, "positions": "learned"}])
def test_a_shrunk_t5_has_room_for_its_spans(model, tp, tmp_path):
    model = model | {"provider": "t5", "decoder_length": 6144 if model else 1440, "sentinels": 4000}
    config = make_trial(big_config(model=model, tp=tp, sequence_parallel=tp > 1), None, tmp_path, True).config
    sample = open_datasets(config).train[0]
    assert len(sample["labels"]) <= len(sample["tokens"]) <= 64 and sample["padding_mask"].sum() <= 2


def test_a_window_still_bites_and_the_numbers_are_plain(tmp_path):
    config = big_config(model={"provider": "mistral"}).updated(
        optimizer={"name": "muon"}, train={"precision": "fp8", "kernels": "transformer_engine"}
    )
    small = make_trial(config, None, tmp_path, on_cpu=True).config
    assert 1 < small.model.sliding_window < small.data.seq_length / 2
    assert (small.optimizer.eps, small.train.precision, small.train.kernels) == (1e-3, "fp64", "torch")


def test_on_cuda_the_runs_own_numbers_come_back(tmp_path):
    numbers = {"precision": "fp8", "fp8_scaling": "block", "compile": True}
    verification = _Verification(small_config(train=numbers), None, tmp_path, None, on_stand_in=True)
    for config in (verification._own, verification._comparable):
        assert config.train.model_dump(include=set(numbers)) == numbers


def test_the_data_set_is_asked_for_whole_batches_though_the_run_ramps_up(tmp_path):
    config = small_config(train={"batch_ramp": [{"batch_size": 2, "until_steps": 9}]})
    assert make_trial(config, 1, tmp_path, on_cpu=True).config.train.total_samples == 3 * 4


def test_conversations_become_packed_documents(tmp_path):
    data = {"paths": [], "conversations": ["chat.jsonl"], "tokenizer": "bytes"}
    small = make_trial(big_config().updated(data=data), None, tmp_path, on_cpu=True).config
    samples = [open_datasets(small).train[number] for number in range(3)]
    assert any(sample["document_ids"].any() and not sample["loss_mask"].all() for sample in samples)
    with pytest.raises(UserError, match=r"data.conversations is for"):
        make_trial(big_config(model={"provider": "bert"}).updated(data=data), None, tmp_path, on_cpu=True)


@pytest.mark.parametrize(("length", "targets"), [(8, 128), (512, 128)])
def test_a_narrow_t5_keeps_its_layers_and_gets_targets_that_suit_its_inputs(length, targets, tmp_path):
    model = {"provider": "t5", "decoder_length": targets, "vocab_size": 200}
    config = small_config(
        model=model, data={"seq_length": length}, parallel={"tp": 2, "sequence_parallel": True}
    )
    small = make_trial(config, None, tmp_path, on_cpu=True).config
    assert small.model.num_layers == 3 and small.model.decoder_length == (targets if length == 8 else 12)
    assert len(open_datasets(small).train[0]["labels"]) == small.model.decoder_length


class EverySixthIsGlobal(LlamaProvider):
    def layer_config(self, index):
        return super().layer_config(index).updated(attention={"window": None if index % 6 == 5 else 512})


def test_every_kind_of_layer_stays_and_an_idle_window_is_named(tmp_path):
    trial = make_trial(big_config(EverySixthIsGlobal()), None, tmp_path, on_cpu=True)
    assert [layer.attention.window for layer in trial.config.model.layer_configs] == [512] * 5 + [None]
    assert any("No sequence outgrows a sliding window" in note for note in trial.changes)
