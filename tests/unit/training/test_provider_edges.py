"""What a provider's own attention and data sets get from the config without asking, or are refused for."""

import random
import threading

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from megaloom import Config, UserError, pretrain
from megaloom.data.loader import TrainLoader
from megaloom.data.reading import read_samples
from megaloom.models import MLP, Attention, GPTProvider, LlamaProvider
from megaloom.models.families.registry import BUILT_IN
from megaloom.training.config.checks import with_model_sizes
from tests.support.commands import write_config
from tests.support.family_oracle import family_batch
from tests.support.ranks import on_ranks
from tests.support.runs import assert_same_steps, train
from tests.support.tiny import global_batch, tiny_config

PACKED = {"data": {"reset_attention_mask": True}}


class Bare(Attention):
    def attend(self, query, key, value, microbatch):
        if microbatch.rotary is not None:
            query, key = microbatch.rotary.rotate(query), microbatch.rotary.rotate(key)
        return microbatch.cp.attention(query, key, value)


class BareLlama(LlamaProvider):
    def build_attention(self, layer):
        return Bare(layer)


class BareBert(BUILT_IN["bert"]):
    def build_attention(self, layer):
        return Bare(layer)


def one_step(provider, ranks=1, model=None, batches=family_batch, **sections):
    model = {"provider": f"{__name__}:{provider}" if provider not in BUILT_IN else provider, **(model or {})}
    train_section = {"steps": 1, "global_batch_size": 4, **sections.pop("train", {})}
    return train(
        tiny_config(model={"num_layers": 2, **model}, train=train_section, **sections), ranks, batches
    )


@pytest.mark.parametrize(
    ("own", "built_in", "ranks", "sections"),
    [
        ("BareLlama", "llama", 4, {"parallel": {"cp": 2, "tp": 2, "sequence_parallel": True}, **PACKED}),
        ("BareLlama", "llama", 1, {"model": {"sliding_window": 3, "scale_scores": False}}),
        ("BareLlama", "llama", 2, {"model": {"dropout": 0.3}, "parallel": {"tp": 2}}),
        ("BareLlama", "llama", 1, {"train": {"recompute": "full"}, **PACKED}),
        ("BareBert", "bert", 1, {}),
    ],
    ids=["documents", "window and scale", "dropout", "recompute", "an encoder's padding"],
)
def test_cp_attention_attends_as_the_built_in_attention_does(own, built_in, ranks, sections):
    assert_same_steps(one_step(own, ranks, **sections), one_step(built_in, ranks, **sections), 1e-12)


class OwnKernel(Attention):
    def attend(self, query, key, value, microbatch):
        heads = (each.transpose(1, 2) for each in (query, key, value))
        return F.scaled_dot_product_attention(*heads, self.mask(microbatch)).transpose(1, 2)

    def mask(self, microbatch):
        return torch.ones(microbatch.shape[1], microbatch.shape[1], dtype=torch.bool).tril()


class Masked(OwnKernel):
    def __init__(self, layer):
        super().__init__(layer)
        self.register_buffer("calls", torch.zeros(()))

    def mask(self, microbatch):
        assert self.calls < 2 or not self.training, "The check's own calls were counted."
        self.calls += 1
        documents = microbatch.batch["document_ids"]
        return super().mask(microbatch) & (documents[:, None, :, None] == documents[:, None, None])


class Shift(nn.Module):
    """Each token sees only the one before it."""

    def forward(self, hidden, microbatch):
        return F.pad(microbatch.whole(hidden), (0, 0, 1, -1)).flatten(0, 1)


class Leaky(GPTProvider):
    def build_attention(self, layer):
        return OwnKernel(layer)


class Shifting(GPTProvider):
    def build_attention(self, layer):
        return Shift()


class ZeroAtFirst(Leaky):
    @property
    def output_init(self):
        return 0.0


class Residual(Shift):
    def forward(self, hidden, microbatch):
        return hidden + super().forward(hidden, microbatch) / 100


class OwnBlock(GPTProvider):
    def build_block(self, layer):
        return Residual()


class Careful(GPTProvider):
    def build_attention(self, layer):
        return Masked(layer)


def whole_rows_first(step, config):
    batch = global_batch(step, config)
    batch["document_ids"][:2] = 0
    return batch


@pytest.mark.parametrize(
    ("provider", "name"),
    [("Leaky", "OwnKernel"), ("Shifting", "Shift"), ("ZeroAtFirst", "OwnKernel"), ("OwnBlock", "Residual")],
)
def test_attention_that_crosses_documents_is_refused(provider, name):
    with pytest.raises(UserError, match=f"^{name} lets tokens see other documents"):
        one_step(provider, batches=whole_rows_first, **PACKED)


def test_attention_with_its_own_mask_is_not():
    assert_same_steps(one_step("Careful", **PACKED), one_step("gpt", **PACKED), 1e-10)


class Forgetful(LlamaProvider):
    def data_step(self, iterator, device):
        batch = super().data_step(iterator, device)
        return {name: batch[name] for name in ("tokens", "labels", "loss_mask")}


def test_a_batch_that_lost_its_documents_is_refused():
    with pytest.raises(UserError, match="has no document_ids or cu_seqlens"):
        one_step("Forgetful", **PACKED)


def without_positions(step, config):
    return {name: value for name, value in global_batch(step, config).items() if name != "position_ids"}


class Careless(LlamaProvider):
    def build_mlp(self, layer):
        return MLP(layer)

    def loss(self, hidden, head, microbatch):
        head.add_cross_entropy(microbatch, "lm", hidden, microbatch.batch["labels"])


@pytest.mark.parametrize(
    "sections",
    [
        {"model": {"num_experts": 4}},
        {"model": {"label_smoothing": 0.1}},
        {"data": {"reset_position_ids": True}},
    ],
    ids=str,
)
def test_an_option_that_an_override_drops_is_refused(sections):
    with pytest.raises(UserError, match="has no effect"):
        one_step("Careless", batches=without_positions, **sections)


class ByRank(LlamaProvider):
    def data_step(self, iterator, device):
        batch = super().data_step(iterator, device)
        return batch | {"labels": batch["labels"].roll(torch.distributed.get_rank(), 1)}


def test_ranks_that_read_different_samples_are_refused():
    with pytest.raises(UserError, match="got different labels"):
        one_step("ByRank", 2, parallel={"pp": 2})


class Drawing:
    def __init__(self, draw):
        self.draw, self.reads = draw, threading.Semaphore(0)

    def __getitem__(self, number):
        value = self.draw(number)
        self.reads.release()
        return value


def loader_of(dataset):
    return TrainLoader(dataset, dp_rank=0, dp_size=1, micro_batch_size=1, global_batch_size=2)


@pytest.mark.parametrize(
    "draw",
    [
        lambda number: torch.rand(()),
        lambda number: torch.manual_seed(number) and torch.randperm(5)[0],
        lambda number: F.dropout(torch.ones(3)).sum() if number >= 2 else torch.zeros(()),
        lambda number: torch.randint(9, (), generator=torch.default_generator),
        lambda number: torch.manual_seed(number) and number,
        lambda number: np.random.rand(),
        lambda number: random.random(),
    ],
    ids=["rand", "manual_seed", "not at first", "the global one by name", "only a seed", "numpy", "python"],
)
def test_a_samples_draws_follow_from_its_number_and_disturb_no_others(draw):
    loader, expected = loader_of(Drawing(draw)), list(read_samples(Drawing(draw), range(4), 0))
    for number in range(4):
        assert next(loader).item() == expected[number]
        state = torch.get_rng_state()
        threading.Event().wait(0.03)  # Time for a wrong draw. A right loader passes with any.
        assert torch.equal(torch.get_rng_state(), state)
    loader.close()
    assert not loader._batches._thread.is_alive()


def test_a_data_set_with_a_generator_of_its_own_is_read_ahead():
    dataset = Drawing(lambda number: torch.rand((), generator=torch.Generator().manual_seed(number)))
    loader = loader_of(dataset)
    next(loader)
    assert all(dataset.reads.acquire(timeout=60) for _ in range(4))
    loader.close()


class Thin(LlamaProvider):
    def build_mlp(self, layer):
        return Shift()


class ThinAndCounted(Thin):
    def flops_per_token(self, seq_length):
        return 1000


@pytest.mark.parametrize(("provider", "is_traced"), [("Thin", True), ("ThinAndCounted", False)])
def test_mfu_counts_the_blocks_that_were_built(provider, is_traced, tmp_path):
    config = Config.load(
        write_config(tmp_path, model={"provider": f"{__name__}:{provider}"}, train={"steps": 1})
    )
    [row] = on_ranks(1, pretrain, config)
    model = with_model_sizes(config).model
    standard = LlamaProvider(**dict(model)).flops_per_token(config.data.seq_length)
    flops = standard - 18 * model.num_layers * model.hidden_size * model.ffn_size if is_traced else 1000
    assert row["tflops"] * 1e12 / row["tokens_per_s"] == pytest.approx(flops)
