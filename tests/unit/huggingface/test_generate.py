import pytest
import torch

from examples.gated_attention import GatedAttention, GatedProvider
from megaloom.core.kernels.kv_cache import KVCache
from megaloom.data import load_tokenizer
from megaloom.data.text_encoding import printable
from megaloom.models import Attention, LlamaProvider
from megaloom.tools import generate
from megaloom.tools.generate import Sampling, generate_tokens
from megaloom.training.saved_models import open_saved_model
from tests.support.predictor import Predictor
from tests.unit.huggingface.helpers import (
    config_from,
    edit_json,
    megaloom,
    our_logits,
    refusal,
    relative_error,
    trained_run,
)

CPU = torch.device("cpu")


def greedy_text(model, prompt, count):
    """Among the byte tokenizer's ids."""
    options = {"max_new_tokens": count, "do_sample": False, "suppress_tokens": list(range(257, 263))}
    tokens = model.generate(torch.tensor([prompt]), **options)[0].tolist()
    return printable(load_tokenizer("bytes").decode(tokens[: -1 if tokens[-1] == 256 else None]))


@pytest.mark.parametrize("name", ["llama", "tied llama", "gpt2"])
def test_greedy_text_is_that_of_transformers(models, capsys, name):
    model, folder = models[name]
    output = megaloom(capsys, "generate", folder, "--prompt", "Once", "--max-new-tokens", 30)
    assert output == greedy_text(model, list(b"Once"), 30) + "\n"


def test_a_tokenizer_that_begins_texts_with_a_token_does_so_for_the_prompt(models, copy_of, capsys):
    import tokenizers

    folder = copy_of("llama")
    backend = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    backend.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 35)])
    backend.save(str(folder / "tokenizer.json"))
    output = megaloom(capsys, "generate", folder, "--prompt", "Once", "--max-new-tokens", 9)
    assert "#" + output == greedy_text(models["llama"][0], list(b"#Once"), 9) + "\n"


def test_each_new_token_is_one_row_through_the_layers(models):
    predictor, rows = Predictor(open_saved_model(str(models["llama"][1])), CPU, torch.float32), []
    predictor.model.layers["0"].register_forward_hook(lambda _, __, hidden: rows.append(len(hidden)))
    list(generate_tokens(predictor.passes, [5, 6, 7], Sampling(4)))
    assert rows == [3, 1, 1, 1]


class GatedOnly(LlamaProvider):
    def build_attention(self, layer):
        return GatedAttention(layer)


class Differential(Attention):
    def attend(self, query, key, value, microbatch):
        first = super().attend(query, key, value, microbatch)
        return first - 0.5 * super().attend(query, -key, value, microbatch)


class TwiceAttending(LlamaProvider):
    def build_attention(self, layer):
        return Differential(layer)


class SmearedKeys(Attention):
    def attend(self, query, key, value, microbatch):
        previous = torch.cat([torch.zeros_like(key[:, :1]), key[:, :-1]], dim=1)
        return super().attend(query, key + previous, value, microbatch)


class Smearing(LlamaProvider):
    def build_attention(self, layer):
        return SmearedKeys(layer)


@pytest.mark.parametrize(
    ("kind", "must_use_cache"),
    [(GatedOnly, True), (TwiceAttending, True), (Smearing, False), (GatedProvider, True)],
)
def test_a_users_attention_generates_what_it_computes_in_training(tmp_path, kind, must_use_cache):
    run = trained_run(tmp_path, kind(), model={"init_std": 0.2, "num_kv_heads": 2}, optimizer={"lr": 0.1})
    tokens = torch.randint(61, (1, 12), generator=torch.Generator().manual_seed(3))
    config = config_from(run, model={"provider": f"{kind.__module__}:{kind.__name__}"})

    predictor, cache = Predictor(open_saved_model(str(run), kind), CPU, torch.float32), KVCache()
    found = torch.stack([predictor.next_logits(tokens[0, :end].tolist(), cache) for end in range(1, 13)])
    assert relative_error(found, our_logits(config, 1, tokens)[0]) < 1e-5
    if must_use_cache:
        assert predictor.uses_cache


@pytest.mark.parametrize(
    ("temperature", "top_p", "expected"),
    [
        (1, 1, [0.1, 0.6, 0.3]),
        (1, 0.7, [0, 2 / 3, 1 / 3]),
        (1, 0.01, [0, 1, 0]),
        (0.5, 1, [1 / 46, 36 / 46, 9 / 46]),
    ],
)
def test_draws_follow_temperature_and_top_p(temperature, top_p, expected):
    logits, generator = torch.tensor([0.1, 0.6, 0.3]).log(), torch.Generator().manual_seed(0)
    uniform = torch.rand(3000, generator=generator)
    draws = Sampling(temperature=temperature, top_p=top_p).choose(logits.expand(3000, 3), uniform).tolist()
    shares = [draws.count(token) / len(draws) for token in range(3)]
    assert shares == pytest.approx(expected, abs=0.03)
    assert [share == 0 for share in shares] == [share == 0 for share in expected]


def test_a_seed_repeats_a_sample(models, capsys):
    command = ["generate", models["llama"][1], "--prompt=--a.b", "--top-p", 0.9, "--max-new-tokens", 20]
    first, again, other = (megaloom(capsys, *command, "--seed", seed) for seed in (1, 1, 2))
    assert first == again != other


def test_text_stays_text_and_characters_stay_whole(models, capsys, monkeypatch):
    monkeypatch.setattr(generate, "generate_tokens", lambda *_: iter("\x1b[2J日本\r\n".encode()))
    assert megaloom(capsys, "generate", models["gpt2"][1], "--prompt", "\a") == "\\x07\\x1b[2J日本\\r\n\n"


def test_generation_stops_at_an_end_token_of_the_generation_config(models, copy_of, capsys):
    folder = copy_of("gpt2")
    likeliest = models["gpt2"][0](torch.tensor([list(b"Once")])).logits[0, -1, :257].argmax().item()
    edit_json(folder / "generation_config.json", eos_token_id=[256, likeliest])
    assert megaloom(capsys, "generate", folder, "--prompt", "Once") == "Once\n"


def test_generation_stops_where_learned_positions_end(models, capsys):
    predictor = Predictor(open_saved_model(str(models["gpt2"][1])), CPU, torch.float32)
    assert len(list(generate_tokens(predictor.passes, [1] * 38, Sampling(100)))) == 3
    assert "40 positions" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--prompt", "x" * 41], "41 tokens, but"),
        (["--prompt", "\udcff"], "not valid UTF-8"),
        (["--temperature", "nan"], "--temperature nan must be 0 or more"),
        (["--top-p", "0"], "--top-p 0.0 must be above 0"),
        (["--top-p", "0.5", "--temperature", "0"], "does nothing"),
    ],
)
def test_bad_flags_are_refused(models, capsys, flags, message):
    assert message in refusal(capsys, "generate", models["gpt2"][1], *flags)


def test_a_model_with_no_tokenizer_needs_one_named(copy_of, capsys):
    folder = copy_of("gpt2")
    expected = megaloom(capsys, "generate", folder, "--max-new-tokens", 5)
    (folder / "tokenizer.json").unlink()
    assert "--tokenizer" in refusal(capsys, "generate", folder)
    assert megaloom(capsys, "generate", folder, "--max-new-tokens", 5, "--tokenizer", "bytes") == expected
