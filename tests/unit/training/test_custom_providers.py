"""Providers as users write them: shared, repeated, unused and frozen parameters, and extra losses."""

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from examples.gated_attention import GatedProvider
from megaloom import UserError
from megaloom.core.tensor_parallel import normal
from megaloom.models import Attention, Block, LlamaProvider
from tests.support.oracle import Reference, train_oracle
from tests.support.runs import assert_same_steps, train
from tests.support.tiny import tiny_config

ZERO3 = {"data_parallel": "zero3"}
SP = {"sequence_parallel": True}


def check(provider, reference, ranks, tolerance=1e-10, **sections):
    config = tiny_config(provider, **sections | {"model": {"num_layers": 3, **sections.get("model", {})}})
    assert_same_steps(train(config, ranks), train_oracle(reference(config.model), config), tolerance)


class GatedReference(Reference):
    def __init__(self, model):
        super().__init__(model)
        self.loss_weights["span"] = model.span_weight
        self.weights.add("temperature")
        for layer in range(model.num_layers):
            self.weights.add(f"layers.{layer}.attention.gate", model.num_heads)

    def attend(self, q, k, v, name):
        gates = 2 * self.weights[f"{name}.gate"].sigmoid()
        return super().attend(q * self.weights["temperature"], k, v, name) * gates[:, None]

    def layer(self, x, index):
        x = super().layer(x, index)
        if index == self.model.num_layers // 2:
            spans = [(row, last) for row, last in self.batch["loss_mask"].nonzero().tolist() if last % 4 == 3]
            total = sum((x[row, last - 3] - x[row, last]).square().mean() for row, last in spans)
            self.extra["span"] = (total, len(spans))
        return x


@pytest.mark.parametrize(
    ("ranks", "parallel", "recompute"),
    [
        (8, {"tp": 2, "pp": 2}, "none"),
        (8, {"tp": 2, "pp": 2, "vpp": 2, **SP}, "full"),
        (6, {"pp": 3, **ZERO3}, "selective"),
    ],
)
def test_the_example_provider(ranks, parallel, recompute):
    check(
        GatedProvider(span_weight=0.3),
        GatedReference,
        ranks,
        model={"num_layers": 4},
        parallel=parallel,
        train={"recompute": recompute, "global_batch_size": 8},
    )


COMPILED = {"compile": True, "precision": "fp32", "global_batch_size": 8}


@pytest.mark.slow
def test_the_example_provider_under_inductor():
    sections = {
        "model": {"num_layers": 1},
        "parallel": {"tp": 2, **SP},
        "train": COMPILED | {"recompute": "full"},
    }
    check(GatedProvider(), GatedReference, 2, 1e-5, **sections)


@pytest.mark.slow
def test_zero3_and_selective_recompute_under_inductor():
    sections = {"parallel": ZERO3, "train": COMPILED | {"recompute": "selective"}}
    check(LlamaProvider(), Reference, 2, 1e-5, **sections)


class OneBlockProvider(LlamaProvider):
    _block: nn.Module | None = None

    def build_block(self, layer):
        if layer.index == 0:
            self._block = super().build_block(layer)
        return self._block


class OneBlockReference(Reference):
    def add_layer(self, name):
        if name == "layers.0":
            super().add_layer(name)

    def layer(self, x, index):
        return self.block(x, "layers.0")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("ranks", "parallel", "recompute"),
    [
        (2, {}, "none"),
        (4, {"pp": 2, "vpp": 2, **ZERO3}, "full"),
        (6, {"pp": 3}, "full"),
        (8, {"tp": 2, "pp": 2, "vpp": 2, **SP}, "none"),
    ],
)
def test_one_block_applied_at_every_depth(ranks, parallel, recompute):
    sections = {"model": {"num_layers": 5}, "train": {"recompute": recompute, "global_batch_size": 8}}
    check(OneBlockProvider(), OneBlockReference, ranks, parallel=parallel, **sections)


def repeats(batch, layer):
    return (int(batch["tokens"][0, 0]) + layer) % 3


class RepeatingBlock(Block):
    def __init__(self, layer, provider):
        super().__init__(layer, provider.build_attention(layer), provider.build_mlp(layer))
        self.index, self.reentrant = layer.index, provider.reentrant

    def forward(self, hidden, microbatch):
        once = super().forward
        for _ in range(repeats(microbatch.batch, self.index)):
            hidden = (
                checkpoint(once, hidden, microbatch, use_reentrant=True)
                if self.reentrant
                else once(hidden, microbatch)
            )
        return hidden


class RepeatingProvider(LlamaProvider):
    reentrant: bool = False

    def build_block(self, layer):
        return RepeatingBlock(layer, self)


class RepeatingReference(Reference):
    def layer(self, x, index):
        for _ in range(repeats(self.batch, index)):
            x = super().layer(x, index)
        return x


@pytest.mark.parametrize(
    ("ranks", "parallel", "recompute", "reentrant"),
    [
        (3, {"data_parallel": "ddp"}, "none", False),
        (3, {}, "full", False),
        (3, {}, "none", True),
        (3, ZERO3, "full", False),
        (8, {"tp": 2, "pp": 2, "vpp": 2, **SP}, "none", False),
    ],
)
def test_use_counts_from_none_to_two_that_differ_between_steps_and_ranks(
    ranks, parallel, recompute, reentrant
):
    # With one microbatch a rank, a block that it skips is unused there for the whole step.
    sections = {"recompute": recompute, "global_batch_size": 6 if ranks == 3 else 8}
    check(
        RepeatingProvider(reentrant=reentrant), RepeatingReference, ranks, parallel=parallel, train=sections
    )


class LateBlock(Block):
    """Uses a parameter inside a reentrant checkpoint, and again outside it."""

    def forward(self, hidden, microbatch):
        return self.mlp_norm(checkpoint(self.mlp_norm, hidden, use_reentrant=True))


class LateProvider(LlamaProvider):
    def build_block(self, layer):
        block = LateBlock(layer, nn.Identity(), nn.Identity())
        del block.attention_norm
        return block


class LateReference(Reference):
    def add_layer(self, name):
        self.add_norm(f"{name}.mlp_norm")

    def block(self, x, name):
        return self.norm(self.norm(x, f"{name}.mlp_norm"), f"{name}.mlp_norm")


def test_a_late_gradient_stops_the_run_and_the_advice_works():
    with pytest.raises(UserError, match=r"layers\.4\.mlp_norm\.weight arrived after its bucket had left"):
        train(tiny_config(LateProvider(), parallel={"bucket_size": 1}), 2)
    check(LateProvider(), LateReference, 2, parallel={"bucket_size": 1, "overlap_grad_reduce": False})


class HeadNormAttention(Attention):
    def __init__(self, layer):
        super().__init__(layer)
        self.gain = layer.tp.parameter([layer.config.head_size], init=normal(1.0), used_on="sharded")

    def attend(self, query, key, value, microbatch):
        query = torch.nn.functional.rms_norm(query, self.gain.shape, self.gain, 1e-6)
        return super().attend(query, key, value, microbatch)


class HeadNormProvider(LlamaProvider):
    def build_attention(self, layer):
        return HeadNormAttention(layer)


class HeadNormReference(Reference):
    def add_layer(self, name):
        super().add_layer(name)
        self.weights.add(f"{name}.attention.gain", self.model.head_size)

    def attend(self, q, k, v, name):
        q = q / (q.square().mean(-1, keepdim=True) + 1e-6).sqrt() * self.weights[f"{name}.gain"]
        return super().attend(q, k, v, name)


@pytest.mark.parametrize("sequence_parallel", [False, True])
def test_a_norm_over_each_head_is_summed_over_tensor_ranks(sequence_parallel):
    parallel = {"tp": 2, "sequence_parallel": sequence_parallel}
    check(HeadNormProvider(), HeadNormReference, 4, parallel=parallel, train={"global_batch_size": 4})


def is_frozen(name):
    return name.startswith(("embedding", "layers.0.")) or name.endswith("mlp.up.weight")


class FrozenProvider(LlamaProvider):
    def build_model(self, stage):
        model = super().build_model(stage)
        for name, parameter in model.named_parameters():
            parameter.requires_grad_(not is_frozen(name))
        return model


class FrozenReference(Reference):
    def __init__(self, model):
        super().__init__(model)
        for name, weight in self.weights.items():
            weight.requires_grad_(not is_frozen(name))


@pytest.mark.parametrize("strategy", ["zero1", "zero3"])
def test_frozen_parameters_and_a_wholly_frozen_stage(strategy):
    parallel = {"tp": 2, "pp": 2, "layers_per_stage": [1, 2], "data_parallel": strategy, **SP}
    sections = {"model": {"tie_embeddings": False}, "train": {"global_batch_size": 8}}
    check(FrozenProvider(), FrozenReference, 8, parallel=parallel, **sections)


class LogitsProvider(LlamaProvider):
    def loss(self, hidden, head, microbatch):
        batch = microbatch.batch
        losses = nn.functional.cross_entropy(head(hidden), batch["labels"].flatten(), reduction="none")
        microbatch.add_loss("lm", (losses * batch["loss_mask"].flatten()).sum())


def test_a_loss_written_with_whole_logits():
    check(LogitsProvider(), Reference, 4, parallel={"tp": 2, **SP}, train={"global_batch_size": 4})


class MistakenBlock(Block):
    def __init__(self, layer, provider):
        super().__init__(layer, provider.build_attention(layer), provider.build_mlp(layer))
        self.mistake = provider.mistake
        if self.mistake == "undeclared":
            self.scale = nn.Parameter(torch.ones(()))
        if self.mistake == "initialised by hand":
            nn.init.zeros_(self.mlp.down.weight)
        if self.mistake == "tied to another shape":
            self.scale = layer.tp.parameter([layer.index + 1], init=1.0, used_on="whole", name="scale")

    def forward(self, hidden, microbatch):
        output = super().forward(hidden, microbatch)
        if self.mistake == "loss on a shard":
            microbatch.add_loss("lm", output.square().sum() * 100)
        if self.mistake == "unlisted loss":
            microbatch.add_loss("lmm", output.sum())
        if self.mistake == "own backward":
            torch.autograd.grad(output.sum(), hidden, retain_graph=True)
        return output


class MistakenProvider(LlamaProvider):
    mistake: str

    def build_block(self, layer):
        return MistakenBlock(layer, self)

    def build_model(self, stage):
        model = super().build_model(stage)
        if self.mistake == "local layer numbers":
            model.layers = nn.ModuleList(model.layers.values())
        return model


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        ("undeclared", r"layers\.0\.scale is not declared"),
        ("initialised by hand", r"layers\.0\.mlp\.down\.weight has no values yet"),
        ("tied to another shape", r"layers\.1\.scale is tied to scale, but differs"),
        ("local layer numbers", r"Two stages have different parameters at layers\.0\."),
        ("loss on a shard", "'lm' differs between tensor-parallel ranks"),
        ("unlisted loss", "'lmm'.*Did you mean lm"),
        ("own backward", "not the step's own"),
    ],
)
def test_mistakes_that_would_give_wrong_results_are_refused(mistake, message):
    with pytest.raises(UserError, match=message):
        train(tiny_config(MistakenProvider(mistake=mistake), parallel={"tp": 2, "vpp": 2, **SP}), 2)
