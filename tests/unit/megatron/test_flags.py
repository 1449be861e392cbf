"""What the flags mean, without training."""

import math

import pytest

from megaloom.cli import megatron
from megaloom.core.errors import UserError
from megaloom.tools.megatron import naming_flags
from megaloom.training.config.checks import check_run
from tests.unit.megatron.helpers import config_of, translated, words

T5 = "--decoder-seq-length 8 --vocab-extra-ids 5"
ROPE = "--position-embedding-type rope"


def value_of(config, key):
    value = config.model_dump(mode="json")
    for name in key.split("."):
        value = value[name]
    return value


# fmt: off
MEANINGS = {
    "": {
        "model.provider": "gpt", "model.activation": "gelu_tanh", "model.ffn_size": 64, "model.bias": True,
        "model.tie_embeddings": True, "model.attention_dropout": 0.1, "model.hidden_dropout": 0.1,
        "model.vocab_size": 61, "data.eod_token": 60, "data.order": "megatron", "data.paths": ["<mock>"],
        "optimizer.betas": [0.9, 0.999], "optimizer.weight_decay": 0.01, "optimizer.schedule": "linear",
        "train.precision": "fp32", "train.global_batch_size": 2, "parallel.data_parallel": "ddp",
        "checkpoint.keep": None, "checkpoint.minutes": None,
    },
    "--no-bias-gelu-fusion": {"model.activation": "gelu"},
    "--disable-bias-linear --add-qkv-bias": {"model.activation": "gelu", "model.bias": False, "model.qkv_bias": True},
    "--swiglu --hidden-size 100": {"model.ffn_size": 256},
    "--num-query-groups 1": {"model.num_kv_heads": 2},
    "--group-query-attention": {"model.num_kv_heads": 1},
    "--apply-layernorm-1p": {"model.zero_centered_gain": True},
    f"{ROPE} --norm-epsilon 1e-6": {"model.provider": "llama", "model.norm": "layernorm", "model.bias": True},
    f"{ROPE} --window-size 7,0": {"model.provider": "mistral", "model.sliding_window": 8, "model.rope_theta": 1e4},
    f"{ROPE} --use-rope-scaling": {"model.rope_scaling.type": "llama3", "model.rope_scaling.factor": 8},
    "--rotary-percent 0.5 --moe-router-topk 4 --moe-aux-loss-coeff 1": {"model.rotary_fraction": 1, "model.top_k": 2},
    "--num-experts 4": {"model.balance_loss_weight": 0, "model.normalize_top_k": True},
    "--num-experts 4 --num-layers 5 --moe-layer-freq 2 --moe-aux-loss-coeff 0.5 --moe-z-loss-coeff 0.25": {
        "model.dense_layers": [1, 3], "model.balance_loss_weight": 1.5, "model.z_loss_weight": 0.75,
        "model.balance_loss_scope": "microbatch",
    },
    "--num-experts 4 --num-layers 3 --moe-layer-freq ([0]+[1]*2) --moe-router-pre-softmax": {
        "model.dense_layers": [0], "model.normalize_top_k": False,
    },
    "--num-experts 4 --moe-router-load-balancing-type none --moe-aux-loss-coeff 1": {"model.balance_loss_weight": 0},
    "--num-experts 4 --moe-router-load-balancing-type sinkhorn --moe-router-topk 1": {
        "model.sinkhorn": True, "model.router_score": "sigmoid", "model.normalize_top_k": False,
    },
    "--num-experts 4 --moe-expert-capacity-factor 1": {"model.drop_policy": "weight"},
    f"{ROPE} --multi-latent-attention": {"model.provider": "deepseek_v3", "model.head_size": 192},
    f"{ROPE} --swiglu --ffn-hidden-size 8 --experimental-attention-variant gated_delta_net --linear-attention-freq 2": {
        "model.provider": "qwen3_5", "model.full_attention_layers": [1], "model.output_gate": False,
    },
    "--optimizer dist_muon --muon-momentum 0.8": {"optimizer.name": "muon", "optimizer.muon.momentum": 0.8},
    "--lr-decay-style WSD --lr-wsd-decay-iters 2": {"optimizer.wsd_decay_style": "exponential"},
    "--eval-global-batch-size 6": {"train.eval_batch_size": 6},
    "--use-tp-pp-dp-mapping --context-parallel-size 2": {"parallel.order": "tp-cp-ep-pp-dp", "parallel.cp": 2},
    "--decoupled-lr 0.5": {
        "optimizer.overrides": [{"pattern": "embedding.weight", "lr": 0.5, "min_lr": 0.0, "weight_decay": None}]
    },
    "--sequence-parallel": {"parallel.sequence_parallel": False},
    "--sequence-parallel --tensor-model-parallel-size 2": {"parallel.sequence_parallel": True},
    "--num-layers 12 --pipeline-model-parallel-size 2 --num-layers-per-virtual-pipeline-stage 2": {"parallel.vpp": 3},
    "--context-parallel-size 2": {"parallel.context_parallel": "all_to_all"},
    "--lr-decay-style constant --min-lr 0.01 --lr-decay-iters 4": {"optimizer.schedule": "constant"},
    "--lr 1 --lr=2 --bf16 --bf16 --hidden_size 8": {"optimizer.lr": 2, "model.hidden_size": 8},
    "--model.hidden_size 8 --hidden-size 32 --train.tokens 64": {"model.hidden_size": 8, "train.tokens": 64},
    "--eval-iters 0": {"train.eval_interval": None},
    "--save x --save-interval 2 --save-retain-interval 4": {"checkpoint.keep": 1, "checkpoint.keep_every": 4},
}
# fmt: on


@pytest.mark.parametrize("flags", MEANINGS)
def test_flags_mean_what_they_do_in_megatron(flags):
    config = config_of(flags)
    assert {key: value_of(config, key) for key in MEANINGS[flags]} == MEANINGS[flags]


def test_bert_and_t5_are_megatrons():
    bert = config_of(script="bert").model
    assert (bert.norm_placement, bert.sentence_head, bert.norm_eps, bert.scale_output_init) == (
        "pre",
        True,
        1e-5,
        True,
    )
    assert config_of("--bert-no-binary-head", script="bert").model.num_segments == 0
    t5 = config_of(f"{T5} --decoder-num-layers 3", script="t5").model
    assert (t5.encoder_layers, t5.decoder_layers, t5.positions, t5.norm) == (2, 3, "learned", "layernorm")
    assert t5.bias and t5.head_bias and t5.scale_scores and not t5.scale_head_input
    assert t5.vocab_size == 61 + 5


@pytest.mark.parametrize(
    ("flags", "paths", "weights", "split"),
    [
        ("--data-path a_text_document", ["a_text_document"], None, "969,30,1"),
        ("--data-path a b --split \"'99, 1,0'\"", ["a", "b"], None, "99,1,0"),
        ("--data-path .7 a 0.3 b --split 100", ["a", "b"], [0.7, 0.3], "100"),
        ("--train-data-path 1 a --valid-data-path 1 b", ["a"], None, "100,0,0"),
    ],
)
def test_data_paths_weights_and_shares(flags, paths, weights, split):
    config = config_of(data=flags)
    assert (config.data.paths, config.data.weights, config.data.split) == (paths, weights, split)
    assert (config.train.eval_interval is None) == (split == "100")


def test_gpt2s_two_files_may_have_any_names(tmp_path):
    (tmp_path / "encoder.json").write_text('{"a": 0, "<|endoftext|>": 1, "b": 2}')
    translation = translated(
        f"--tokenizer-type GPT2BPETokenizer --vocab-file {tmp_path}/encoder.json --merge-file vocab.bpe"
    )
    assert (translation.config.model.vocab_size, translation.config.data.eod_token) == (3, 1)
    assert "keeps no tokenizer" in translation.notices


def test_the_default_batch_is_one_microbatch_for_each_replica():
    assert config_of("--tensor-model-parallel-size 2", world_size=8).train.global_batch_size == 8
    assert config_of("--parallel.tp 2", world_size=8).train.global_batch_size == 8


def batch_sizes(config):
    return [len(config.train.samples_of(step)) for step in range(1, config.train.steps + 1)]


def test_batch_sizes_ramp_up():
    ramped = config_of("--rampup-batch-size 2 2 13 --global-batch-size 8", length="--train-samples 40")
    assert batch_sizes(ramped) == [2, 2, 2, 4, 6, 8, 8, 8]
    stepped = translated("--step-batch-size-schedule '0:2, 70:4 0.2K:6' --global-batch-size 8")
    assert batch_sizes(stepped.config) == [2, 2, 4, 4, 6, 6]
    assert "--global-batch-size (" in stepped.notices


@pytest.mark.parametrize("style", ["linear", "cosine"])
@pytest.mark.parametrize(
    ("length", "warmup", "decay"),
    [
        ("--train-iters 20 --lr-warmup-iters 3 --lr-decay-iters 15", 12, 60),
        ("--train-iters 20 --lr-warmup-fraction 0.125", 10, 80),
        ("--train-samples 81 --lr-warmup-samples 7 --lr-decay-samples 70", 7, 70),
        ("--train-iters 20 --lr-warmup-iters 2 --step-batch-size-schedule '0:2 160:4'", 8, 80),
    ],
)
def test_the_rate_follows_from_the_samples_read_before_a_step(style, length, warmup, decay):
    translation = translated(
        f"--global-batch-size 4 --lr 1 --min-lr 0.1 --lr-decay-style {style}", length=length
    )
    config = translation.config
    assert config.train.steps == 20
    for step in range(1, 21):
        samples = config.train.samples_of(step)
        done = min((samples.start - warmup) / (decay - warmup), 1)
        expected = 0.1 + 0.9 * (1 - done if style == "linear" else math.cos(math.pi * done / 2) ** 2)
        if samples.start < warmup:
            expected = samples.start / warmup
        assert config.optimizer.lr_factor(step, config.train) == pytest.approx(expected), step


def test_the_inverse_square_root_follows_from_the_samples_read_before_a_step():
    flags = "--global-batch-size 4 --lr 1 --lr-decay-style inverse-square-root"
    config = translated(flags, length="--train-iters 20 --lr-warmup-iters 2").config
    assert [config.optimizer.lr_factor(step, config.train) for step in (1, 2, 3, 9)] == [0, 0.5, 1, 0.5]


@pytest.mark.parametrize(
    ("flags", "without", "difference"),
    [
        ("", "--make-vocab-size-divisible-by 1", "padding, up to 128"),
        ("--tensor-model-parallel-size 2", "--make-vocab-size-divisible-by 1", "padding, up to 256"),
        ("--eod-mask-loss", "--calculate-per-token-loss", "mean over all counted tokens"),
        ("--fp16", "--hysteresis 1", "halves at each overflow"),
        (
            "--num-experts 4 --moe-expert-capacity-factor 1 --moe-token-drop-policy position",
            "--moe-token-drop-policy probs",
            "keeps the earliest positions",
        ),
        ("", "--eval-iters 0", "reads the same samples"),
    ],
)
def test_a_difference_is_printed_only_where_it_applies(flags, without, difference):
    assert difference in translated(flags).notices
    assert difference not in translated(f"{flags} {without}").notices


def test_all_that_we_lack_is_refused_in_one_message(capsys):
    lacking = "--qk-l2-norm --use-mup --loss-scale 8 --optimizer lion --hiden-size 4 --seed x"
    assert megatron.main("gpt", words(f"{lacking} --use-flash-attn --a\x1b[2Jb")) == 2
    message = capsys.readouterr().err
    assert message.count("error:") == 1 and "use-flash-attn" not in message and "\x1b" not in message
    assert all(word in message for word in lacking.split() if word.startswith("--"))
    assert "Did you mean --hidden-size?" in message and "has only adam, sgd, muon or dist_muon" in message


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--bf16 true", "takes no value"),
        ("--lr", "needs a value"),
        ("--lr nan", "takes a number"),
        ("--bf16 --fp16", "neither --bf16"),
        ("--train-samples 8", "one of --train-iters and --train-samples"),
        ("--lr-warmup-samples 8", "Use --lr-warmup-iters"),
        ("--lr-decay-style WSD", "needs --lr-wsd-decay-iters"),
        ("--data-path x", "not with --mock-data and --data-path"),
        ("--no-position-embedding", "only for rope"),
        ("--window-size 4,4", "must be N,0"),
        ("--num-experts 4 --moe-router-topk 1", "learns nothing"),
        ("--num-experts 4 --moe-layer-freq len([1])", "must be a period"),
        ("--step-batch-size-schedule 5K:2", "from token 0 on"),
        ("--step-batch-size-schedule two", "from token 0 on"),
        ("--rampup-batch-size 2 4 10 --global-batch-size 8", "an increment that leads"),
        ("--tokenizer-type Llama2Tokenizer", "needs --tokenizer-model"),
        (
            f"--tokenizer-type GPT2BPETokenizer --vocab-file {__file__} --merge-file b.txt",
            "a JSON object of ids",
        ),
        ("--dry-run", "--print-config turns"),
        ("--tensor-model-parallel-size 3", "parallel.tp comes from --tensor-model-parallel-size"),
    ],
)
def test_bad_flags_get_a_clear_error(flags, message):
    with pytest.raises(UserError, match=message), naming_flags():
        check_run(config_of(flags), 3)


def test_a_config_and_megatrons_flags_do_not_mix(capsys):
    assert megatron.main("gpt", ["run.yaml", *words()]) == 2
    assert "CONFIG or Megatron's flags, not both" in capsys.readouterr().err
