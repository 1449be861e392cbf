"""Short runs of ours, whose state after three steps is written again as a checkpoint of Megatron's."""

import functools

import pytest
import torch

from megaloom.core.checkpoint import Checkpoint
from tests.support.commands import in_turn, read_metrics
from tests.support.ranks import on_ranks
from tests.unit.megatron.helpers import config_of, words
from tests.unit.megatron.writer import Writer

STEP = 3
_RUN = """--num-layers 4 --num-attention-heads 4 --vocab-size 64 --ffn-hidden-size 20 --global-batch-size 4
    --attention-dropout 0 --hidden-dropout 0 --init-method-std 0.2 --log-interval 1 --eval-iters 0 --split 90,10,0"""
_LLAMA = """--swiglu --normalization RMSNorm --position-embedding-type rope --disable-bias-linear
    --untie-embeddings-and-output-weights --qk-layernorm"""
_GROUPS = "--group-query-attention --num-query-groups 2"
_LATENT = "--multi-latent-attention --kv-lora-rank 6 --qk-head-dim 4 --qk-pos-emb-head-dim 2 --v-head-dim 6"
_EXPERTS = "--num-experts 4 --moe-ffn-hidden-size 6 --moe-shared-expert-intermediate-size 12"
MODELS = {
    "gpt": "",
    "rope": "--position-embedding-type rope",
    "llama": f"{_LLAMA} {_GROUPS}",
    "bf16": f"{_LLAMA} {_GROUPS} --bf16",
    "sparse": f"{_LLAMA} {_GROUPS} {_EXPERTS}",
    "latent": f"""{_LLAMA} {_LATENT} --q-lora-rank 8 {_EXPERTS} --moe-layer-freq [0,1,1,1]
        --moe-router-score-function sigmoid --moe-router-enable-expert-bias --norm-epsilon 1e-6""",
    "full-query": f"{_LLAMA} {_LATENT}",
}
TP, PP, EP = (f"--{axis}-model-parallel-size 2" for axis in ("tensor", "pipeline", "expert"))
LEGACY, FLAT = "--ckpt-format torch", "--use-distributed-optimizer"
ENGINE = "--transformer-impl transformer_engine"
SECTIONS = {"param": "weights", "exp_avg": "optimizer/exp_avg", "exp_avg_sq": "optimizer/exp_avg_sq"}


class Unbroken:
    def __init__(self, model, run_dir, corpus):
        self.flags, self.corpus = f"{_RUN} {MODELS[model]}", corpus
        self.rows = self.train(f"--save {run_dir} --save-interval {STEP}")
        self.saved = Checkpoint(run_dir / f"checkpoints/step_{STEP:08d}")

    def config(self, flags, ranks=1):
        return config_of(f"{self.flags} {flags}", data=f"--data-path {self.corpus}", world_size=ranks)

    def train(self, flags, ranks=1):
        on_ranks(ranks, in_turn, config := self.config(flags, ranks))
        return curve(config.run_dir)

    def write(self, folder, layout="", release=20, **common):
        """Returns the iteration's folder."""
        buffers = self.saved.section("buffers")

        @functools.cache
        def read(key, name):
            return (buffers if name in buffers.shapes else self.saved.section(SECTIONS[key])).read(name)

        flags = " ".join(words(f"{self.flags} {layout}"))
        return Writer(flags, self.saved.weights.shapes | buffers.shapes, read, STEP, release).write(
            folder, **common
        )

    def assert_same_state(self, found):
        assert (found.step, found.extras["data"]["samples"]) == (STEP, self.saved.extras["data"]["samples"])
        for section in (*SECTIONS.values(), "optimizer_scalars/step", "buffers"):
            expected, stored = self.saved.section(section), found.section(section)
            assert stored.shapes == expected.shapes
            for name in expected.shapes:
                assert torch.equal(stored.read(name), expected.read(name)), (section, name)

    def assert_goes_on(self, rows):
        assert rows == {step: pytest.approx(row, rel=1e-4) for step, row in self.rows.items() if step > STEP}


def curve(run_dir):
    return {row["step"]: (row["loss"], row["grad_norm"], row["lr"]) for row in read_metrics(run_dir)}


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}
