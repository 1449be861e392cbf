"""Scores and generation of models whose positions or layers a cache or a batch would upset."""

import pytest
import torch

from megaloom.core.errors import UserError
from megaloom.models.auto.provider import TransformersProvider
from megaloom.tools.predictor import load_predictor
from megaloom.training.inference.generation import generate
from megaloom.training.inference.sampling import Sampling
from megaloom.training.inference.scoring import score
from megaloom.training.saved_models import open_saved_model
from tests.unit.auto.support import save

pytestmark = pytest.mark.slow

LONGROPE = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [4.0] * 4, "factor": 2.0}
LONGROPE |= {"original_max_position_embeddings": 16}
TEXTS = [torch.arange(length).mul(7).remainder(50).tolist() for length in (40, 6, 20, 30)]


def passes_of(folder, dtype=torch.float32):
    return load_predictor(open_saved_model(str(folder), TransformersProvider), torch.device("cpu"), dtype)


@pytest.mark.parametrize(("rope", "limit"), [(LONGROPE, 64), ({"rope_type": "dynamic", "factor": 4.0}, 16)])
@torch.no_grad()
def test_a_texts_frequencies_follow_neither_its_neighbours_nor_earlier_calls(rope, limit, tmp_path):
    model = save(tmp_path, "olmo2", rope_parameters=rope, max_position_embeddings=limit)
    passes = passes_of(tmp_path)
    answers = generate(passes, TEXTS, Sampling(1), lambda *_: False)
    for tokens, ours, answer in zip(TEXTS, score(passes, TEXTS, 1000), answers, strict=True):
        fresh = type(model).from_pretrained(tmp_path)
        theirs = (
            fresh(torch.tensor([tokens[:-1]])).logits[0].log_softmax(1)[range(len(tokens) - 1), tokens[1:]]
        )
        torch.testing.assert_close(ours.log_probs.float(), theirs, atol=1e-4, rtol=1e-4)
        assert answer == [fresh(torch.tensor([tokens])).logits[0, -1].argmax()]


def test_a_convolution_gets_no_cache_however_little_it_matters_yet(tmp_path):
    model = save(tmp_path, "lfm2", layer_types=["conv", "full_attention", "conv"])
    for name, parameter in model.named_parameters():
        parameter.data.mul_(0 if "conv.out_proj" in name else 1)
    model.save_pretrained(tmp_path)
    assert not passes_of(tmp_path, torch.bfloat16).can_use_cache()


def test_generation_ends_with_a_table_of_positions_whatever_its_name(tmp_path):
    save(tmp_path, "gpt2", n_positions=48)
    passes = passes_of(tmp_path)
    assert [*map(len, generate(passes, [[1] * 46], Sampling(10), lambda *_: False))] == [3]
    with pytest.raises(UserError, match="has 48 positions"):
        score(passes, [[1] * 50], 100)
