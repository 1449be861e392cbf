"""Flags that no checkpoint of Megatron's covers, against the equations that they stand for there."""

import math

import pytest
import torch
import torch.nn.functional as F

from megaloom.tools.megatron.parsing import parse
from megaloom.training.megatron.arguments import as_read_by
from megaloom.training.megatron.model import model_keys
from tests.support.oracle import Reference, train_oracle
from tests.support.runs import assert_same_steps, train
from tests.support.tiny import tiny_config
from tests.unit.megatron.helpers import words

LLAMA = """--swiglu --ffn-hidden-size 12 --normalization RMSNorm --position-embedding-type rope --disable-bias-linear
    --attention-dropout 0 --hidden-dropout 0"""
LATENT = """--multi-latent-attention --kv-lora-rank 6 --qk-head-dim 4 --qk-pos-emb-head-dim 16 --v-head-dim 6
    --max-position-embeddings 256"""
GROUPS = "--num-experts 12 --moe-router-num-groups 3 --moe-router-group-topk 2"


class FromFlags(Reference):
    def __init__(self, model, args):
        self.args = args
        super().__init__(model)


class Latent(FromFlags):
    def add_layer(self, name):
        super().add_layer(name)
        args, heads, hidden = self.args, self.args.num_attention_heads, self.args.hidden_size
        del self.weights[f"{name}.attention.qkv.weight"]
        shapes = {
            "query": (heads * (args.qk_head_dim + args.qk_pos_emb_head_dim), args.q_lora_rank or hidden),
            "kv_down": (args.kv_lora_rank + args.qk_pos_emb_head_dim, hidden),
            "kv": (heads * (args.qk_head_dim + args.v_head_dim), args.kv_lora_rank),
            "output": (hidden, heads * args.v_head_dim),
        }
        shapes |= {"query_down": (args.q_lora_rank, hidden)} if args.q_lora_rank else {}
        for latent, rank in (("query", args.q_lora_rank), ("kv", args.kv_lora_rank)):
            shapes |= {f"{latent}_norm": (rank,)} if rank and args.qk_layernorm else {}
        for part, shape in shapes.items():
            self.weights.add(f"{name}.attention.{part}.weight", *shape)

    def attention(self, x, name):
        args, heads = self.args, (self.args.num_attention_heads, -1)

        def expanded(latent, part):
            if f"{name}.{part}_norm.weight" in self.weights:
                latent = self.norm(latent, f"{name}.{part}_norm")
            return (
                self.linear(latent, f"{name}.{part}")
                .unflatten(-1, heads)
                .tensor_split([args.qk_head_dim], -1)
            )

        query, turning = expanded(self.linear(x, f"{name}.query_down") if args.q_lora_rank else x, "query")
        latent, shared = self.linear(x, f"{name}.kv_down").tensor_split([args.kv_lora_rank], -1)
        key, value = expanded(latent, "kv")
        scores = torch.einsum("bihd,bjhd->bhij", query, key)
        scores = scores + torch.einsum(
            "bihd,bjd->bhij", self.turn(turning), self.turn(shared[:, :, None])[:, :, 0]
        )
        scores = scores * self.gain(args.mscale if args.release == 13 else self.all_dim) ** 2
        scores = scores / math.sqrt(args.qk_head_dim + args.qk_pos_emb_head_dim)
        odds = scores.masked_fill(torch.ones_like(scores).triu(1) > 0, -math.inf).softmax(-1)
        return self.linear(torch.einsum("bhij,bjhd->bihd", odds, value).flatten(2), f"{name}.output")

    @property
    def all_dim(self):
        return (
            float(self.args.release == 13) if self.args.mscale_all_dim is None else self.args.mscale_all_dim
        )

    def gain(self, mscale):
        return 1 + 0.1 * mscale * math.log(self.args.rotary_scaling_factor)

    def turn(self, x):
        """YaRN (Peng et al. 2023, arXiv:2309.00071) on neighbouring features."""
        args, half = self.args, x.shape[-1] // 2
        pairs, length = torch.arange(half, dtype=torch.float64), 1.0
        frequencies = args.rotary_base ** -(pairs / half)
        if args.rope_type != "rope":
            positions = args.max_position_embeddings if args.release == 13 else 4096
            fast, slow = (half * math.log(positions / (2 * math.pi * n), args.rotary_base) for n in (32, 1))
            first, last = max(math.floor(fast), 0), min(math.ceil(slow), 2 * half - 1)
            slowed = ((pairs - first) / (last - first)).clamp(0, 1)
            frequencies = frequencies * (1 - slowed + slowed / args.rotary_scaling_factor)
            length = self.gain(args.mscale) / self.gain(self.all_dim)
        turned = torch.complex(x[..., ::2], x[..., 1::2]) * torch.exp(
            1j * self.positions[..., None, None] * frequencies
        )
        return length * torch.cat([turned.real, turned.imag], -1)


class Grouped(FromFlags):
    def experts(self, x, name):
        args, weights = self.args, self.weights
        logits = x @ weights[f"{name}.router.weight"].T
        is_sigmoid = args.moe_router_score_function == "sigmoid"
        scores = (
            logits.sigmoid() if is_sigmoid else logits.softmax(-1) if args.moe_router_pre_softmax else logits
        )
        groups = scores.unflatten(-1, (args.moe_router_num_groups, -1))
        worth = groups.topk(args.moe_router_topk // args.moe_router_group_topk).values.sum(-1, keepdim=True)
        is_open = worth >= worth.topk(args.moe_router_group_topk, -2).values[..., -1:, :]
        mix, chosen = groups.where(is_open, -math.inf).flatten(-2).topk(args.moe_router_topk)
        if is_sigmoid:
            mix = mix / mix.sum(-1, keepdim=True)
        elif not args.moe_router_pre_softmax:
            mix = mix.softmax(-1)
        mix = (F.one_hot(chosen, args.num_experts) * mix[..., None]).sum(
            -2
        ) * args.moe_router_topk_scaling_factor
        inner = self.activate(torch.einsum("bsh,efh->bsef", x, weights[f"{name}.up.weight"]))
        return torch.einsum("bsef,ehf,bse->bsh", inner, weights[f"{name}.down.weight"], mix)


def check(oracle, flags, release=None):
    args = as_read_by(release, [], parse(words(f"{LLAMA} {flags}"))[0])
    model = {key.removeprefix("model."): value for key, value in model_keys("gpt", args).items()}
    config = tiny_config(model=model, train={"steps": 1})
    assert_same_steps(train(config, 1), train_oracle(oracle(config.model, args), config), 1e-10)


@pytest.mark.parametrize(
    ("flags", "release"),
    [
        ("--rope-type rope --rotary-scaling-factor 40", None),
        ("--rotary-scaling-factor 40 --q-lora-rank 8", None),
        ("--rotary-scaling-factor 40 --q-lora-rank 8 --qk-layernorm --mscale 0.7 --mscale-all-dim 1.2", 20),
        ("--rotary-scaling-factor 40 --qk-layernorm", 13),
        ("--rotary-scaling-factor 40 --mscale 0.7", 13),
    ],
)
def test_latent_attention_with_yarn(flags, release):
    check(Latent, f"{LATENT} {flags}", release)


@pytest.mark.parametrize(
    "flags",
    [
        "--moe-router-topk 6",
        "--moe-router-topk 4 --moe-router-pre-softmax",
        "--moe-router-topk 3 --moe-router-score-function sigmoid",
    ],
)
def test_group_limited_routing(flags):
    check(Grouped, f"{GROUPS} --moe-router-topk-scaling-factor 2.5 {flags}")
