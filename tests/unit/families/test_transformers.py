"""Logits, raw gradients, packing, generation and the round trip, against transformers' own classes."""

import copy
import itertools

import pytest
import torch
import torch.nn.functional as F

from megaloom.core.checkpoint.boxes import whole
from megaloom.core.kernels.kv_cache import KVCache
from megaloom.models.building import parameter_shapes
from megaloom.tools.verify.logical import owned_gradients
from megaloom.training.job import joined
from megaloom.training.run.initial_weights import load_initial_weights
from megaloom.training.saved_models import open_saved_model
from megaloom.training.step import Trainer
from tests.support.predictor import Predictor
from tests.support.ranks import on_ranks
from tests.support.runs import assemble, assert_same_tensors
from tests.unit.families.their_models import LENGTH, MODELS, TOKENS, their_model
from tests.unit.huggingface.helpers import (
    assert_same_bits,
    config_from,
    load_in_transformers,
    megaloom,
    our_logits,
    relative_error,
    saved,
    tensors_in,
)

LABELS = TOKENS.roll(-1, 1)


@pytest.fixture(scope="module", params=MODELS)
def pair(request, tmp_path_factory):
    model = their_model(request.param)
    return model, saved(model, tmp_path_factory.mktemp("model"))


def config_for(folder, **sections):
    is_sparse = open_saved_model(str(folder)).provider.num_experts > 0
    model = {"balance_loss_weight": 0} if is_sparse else {}
    return config_from(
        folder, model=model, data={"seq_length": LENGTH}, train={"micro_batch_size": 2}, **sections
    )


def our_gradients(config):
    with joined(config) as (config, state):
        trainer, seen = Trainer(config, state), []
        load_initial_weights(trainer)
        finish = trainer.optimizer.buckets.finish
        trainer.optimizer.buckets.finish = lambda: (finish(), seen.append(owned_gradients(trainer)))
        trainer.train_step(1, iter([{"tokens": TOKENS, "labels": LABELS}]))
        return seen[0]


def their_gradients(model, folder):
    """Under our names, by way of a folder. The logits vouch for the table that this reads."""
    model = copy.deepcopy(model)
    F.cross_entropy(model(TOKENS).logits.flatten(0, 1), LABELS.flatten()).backward()
    for parameter in model.parameters():
        parameter.data = parameter.grad
    source = open_saved_model(str(saved(model, folder)))
    shapes = parameter_shapes(source.provider)
    weights = source.weights(shapes)
    return {name: weights.read(name, whole(shape)).double() for name, shape in shapes.items()}


def test_logits_and_raw_gradients(pair, tmp_path):
    model, folder = pair
    assert relative_error(our_logits(config_for(folder), 1, TOKENS), model(TOKENS).logits) < 1e-5
    ours = assemble(on_ranks(2, our_gradients, config_for(folder, parallel={"tp": 2})))
    assert_same_tensors(ours, their_gradients(model, tmp_path), 1e-5)


def test_each_packed_document_is_alone(pair):
    model, folder = pair
    borders = [(0, 1, 3, 64, 70, LENGTH), (0, 67, LENGTH)]
    documents = [
        [row[a:b] for a, b in itertools.pairwise(each)] for row, each in zip(TOKENS, borders, strict=True)
    ]
    expected = torch.stack([torch.cat([model(part[None]).logits[0] for part in row]) for row in documents])
    fields = {
        "document_ids": torch.stack(
            [torch.cat([part * 0 + i for i, part in enumerate(row)]) for row in documents]
        ),
        "position_ids": torch.stack(
            [torch.cat([torch.arange(len(part)) for part in row]) for row in documents]
        ),
    }
    assert relative_error(our_logits(config_for(folder), 1, TOKENS, fields), expected) < 1e-5


@pytest.mark.parametrize("prompt", [2, 70])
def test_generation_with_a_cache(pair, prompt):
    model, folder = pair
    predictor = Predictor(open_saved_model(str(folder)), torch.device("cpu"), torch.float32)
    cache, tokens = KVCache(), TOKENS[0].tolist()
    ours = torch.stack(
        [predictor.next_logits(tokens[:length], cache) for length in range(prompt, prompt + 9)]
    )
    assert predictor.uses_cache
    assert relative_error(ours, model(TOKENS).logits[0, prompt - 1 : prompt + 8]) < 1e-5


def test_it_goes_out_again(pair, tmp_path, capsys):
    model, folder = pair
    megaloom(capsys, "export", folder, tmp_path / "out")
    again = load_in_transformers(tmp_path / "out")
    assert type(again) is type(model)
    assert_same_bits(again.state_dict(), model.state_dict())
    assert relative_error(again(TOKENS).logits, model(TOKENS).logits) < 1e-5
    assert len(tensors_in(tmp_path / "out")) == len(tensors_in(folder))


def test_tensors_as_transformers_holds_them_in_memory_read_the_same(pair, tmp_path):
    model, folder = pair
    first, second = (
        open_saved_model(str(each)) for each in (folder, saved(model, tmp_path, save_original_format=False))
    )
    shapes = parameter_shapes(first.provider)
    sources = first.weights(shapes), second.weights(shapes)
    for name, shape in shapes.items():
        assert torch.equal(*(source.read(name, whole(shape)) for source in sources)), name
