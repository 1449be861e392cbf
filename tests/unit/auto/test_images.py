"""Conversations with images, against each model's own processor and the plain model."""

import base64
import io
import json
import runpy

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
import torch.nn.functional as F
from PIL import Image
from safetensors.torch import load_file

from megaloom import Config, UserError, pretrain
from megaloom.data.reading import collate
from megaloom.models.auto.images import Processor, _load
from megaloom.tools.dry_run import dry_run
from megaloom.tools.export import export
from megaloom.tools.generate import Sampling, generate
from megaloom.tools.verify.logical import local_weights, owned_gradients
from megaloom.training.build import stage_layers
from megaloom.training.config.checks import with_model_sizes
from megaloom.training.datasets import open_datasets
from megaloom.training.job import joined
from megaloom.training.run.initial_weights import load_initial_weights
from megaloom.training.saved_models import open_saved_model
from megaloom.training.step import Trainer
from tests.support.commands import ROOT
from tests.support.ranks import on_ranks
from tests.support.runs import assemble, assert_same_tensors
from tests.unit.auto.support import WITH_IMAGES, save, save_with_images


def picture(number):
    height, width = [(16, 16), (24, 8), (8, 32)][number]
    return Image.fromarray(
        np.random.default_rng(number).integers(256, size=(height, width, 3), dtype=np.uint8)
    )


def as_png(number):
    picture(number).save(buffer := io.BytesIO(), "png")
    return buffer.getvalue()


def talk(*turns):
    """A number in a turn is an image."""
    return [
        {
            "role": ("user", "assistant")[index % 2],
            "content": [
                {"type": "image", "path": f"{part}.png"}
                if isinstance(part, int)
                else {"type": "text", "text": part}
                for part in turn
            ],
        }
        for index, turn in enumerate(turns)
    ]


TALKS = [
    talk([0, "what is this"], ["red"]),
    talk(["this", 1, "and", 2], ["both"], ["and that", 0], ["blue and red"]),
    talk([2, "what"], ["blue"]),
    *(talk(["hello " * count], ["hello there"]) for count in (70, 71, 72, 2)),
]


def write(folder, records):
    for number in range(3):
        picture(number).save(folder / f"{number}.png")
    (folder / "talks.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    return folder / "talks.jsonl"


def config_for(model, path, provider="transformers", **data):
    train = {"steps": 1, "global_batch_size": 6, "micro_batch_size": 1, "precision": "fp32"}
    data = {"conversations": [str(path)], "seq_length": 80, "split": "1", **data}
    return Config.from_dict(
        {"model": {"provider": provider, "init_from": str(model)}, "data": data, "train": train}
    )


def batches_of(config):
    [samples] = open_datasets(with_model_sizes(config)).train.sources
    return [collate(samples, [samples[number]]) for number in range(len(samples))]


def gradients(configs):
    found = []
    for config in configs:
        with joined(config) as (config, state):
            trainer, batches = Trainer(config, state), batches_of(config)
            load_initial_weights(trainer)
            # Each microbatch with images meets one with none on the other rank, and the fillers count for nothing.
            shown, blank = (
                [each for each in batches if ("pixel_values" in each) == has] for has in (True, False)
            )
            filler = blank[0] | {"loss_mask": blank[0]["loss_mask"] * 0}
            dealt = [each for pair in zip([*shown, filler, filler], blank, strict=False) for each in pair]
            assert len(shown) <= len(blank) == 3
            trainer.compute_gradients(1, iter(dealt[state.dp.rank :: state.dp.size]))
            trainer.optimizer.buckets.finish()
            found.append(owned_gradients(trainer))
    return found


def plain_gradients(model, folder, talks=TALKS):
    processor, total, count = _load(Processor(str(folder))), 0, 0
    asker, answerer, end = processor.tokenizer.convert_tokens_to_ids(["<user>", "<assistant>", "<end>"])
    for messages in talks:
        parts = (part for message in messages for part in message["content"])
        images = [picture(int(part["path"][0])) for part in parts if part["type"] == "image"]
        text = processor.apply_chat_template(messages)
        inputs = processor(text=[text], images=[images] if images else None, return_tensors="pt")
        ids = inputs["input_ids"][0]
        in_answer = ((ids == answerer).cumsum(0) == (ids == asker).cumsum(0)) & (ids != answerer)
        in_answer &= (ids == asker).cumsum(0) > 0
        logits = model(**inputs).logits[0]
        total += F.cross_entropy(logits[:-1][in_answer[1:]], ids[1:][in_answer[1:]], reduction="sum")
        count += in_answer.sum()
    assert ids[-1] == end
    (total / count).backward()
    return {name: torch.zeros_like(p) if p.grad is None else p.grad for name, p in model.named_parameters()}


@pytest.mark.parametrize(
    "kind", [pytest.param(kind, marks=[pytest.mark.slow] * (kind != "qwen3_vl")) for kind in WITH_IMAGES]
)
def test_gradients_are_those_of_transformers(kind, tmp_path):
    model = save_with_images(tmp_path / "model", kind)
    config = config_for(tmp_path / "model", write(tmp_path, [{"messages": each} for each in TALKS]))
    layouts = [{"data_parallel": "zero3"}, {"pp": 2, "layers_per_stage": [1, 2]}, {"tp": 2}]
    configs = [
        config.updated(parallel=layout, train={"recompute": "full" if "tp" in layout else "none"})
        for layout in layouts
    ]
    expected = plain_gradients(model, tmp_path / "model")
    assert any(each.any() for name, each in expected.items() if "vis" in name)
    for by_rank in zip(*on_ranks(2, gradients, configs), strict=True):
        assert_same_tensors(assemble(by_rank), expected, 1e-3 if kind == "gemma3" else 1e-4)


def gradients_by_step_and_weights(configs, steps):
    found = []
    for config in configs:
        with joined(config) as (config, state):
            load_initial_weights(trainer := Trainer(config, state))

            def look_and_update(trainer=trainer, update=trainer.optimizer.step):
                found.append(owned_gradients(trainer))
                return update()

            trainer.optimizer.step = look_and_update
            for number, batches in enumerate(steps, 1):
                filler = batches[0] | {"loss_mask": batches[0]["loss_mask"] * 0}
                dealt = [*batches, filler, filler, filler][state.dp.rank :: state.dp.size]
                trainer.train_step(number, iter(dealt))
            found.append(local_weights(trainer))
    return found


@pytest.mark.slow
@pytest.mark.parametrize("kind", WITH_IMAGES)
def test_a_step_with_no_image_on_any_rank(kind, tmp_path):
    """As the first step, and after one with images, whose gradient for the tower must not linger."""
    model, steps, expected = save_with_images(folder := tmp_path / "model", kind), [], []
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for talks, has_images in ((TALKS[3:], False), (TALKS[:3], True), (TALKS[3:], False)):
        config = config_for(folder, write(tmp_path, [{"messages": each} for each in talks]))
        steps.append(batches_of(config))
        expected.append(plain_gradients(model, folder, talks))
        assert len(steps[-1]) <= 4 and all(("pixel_values" in each) == has_images for each in steps[-1])
        assert any(each.any() for name, each in expected[-1].items() if "vis" in name) == has_images
        optimizer.step()
        optimizer.zero_grad()
    expected.append({name: each.detach() for name, each in model.named_parameters()})

    sgd = {"name": "sgd", "lr": 0.01, "min_lr": 0.01, "momentum": 0, "weight_decay": 0, "warmup_steps": 0}
    config = config.updated(train={"steps": 3, "global_batch_size": 4}, optimizer=sgd | {"clip_grad": None})
    layouts = [{"data_parallel": "zero3"}, {"pp": 2, "layers_per_stage": [1, 2]}, {"tp": 2}]
    configs = [config.updated(parallel=layout) for layout in layouts]
    found = zip(*on_ranks(2, gradients_by_step_and_weights, configs, steps), strict=True)
    for by_rank, plain in zip(found, expected * len(layouts), strict=True):
        assert_same_tensors(assemble(by_rank), plain, 1e-3 if kind == "gemma3" else 1e-4)


@pytest.fixture(scope="module")
def llava(tmp_path_factory):
    save_with_images(folder := tmp_path_factory.mktemp("llava"), "llava")
    return folder


def asking(content, **beside):
    return {
        "messages": [{"role": "user", "content": content}, {"role": "assistant", "content": "red"}],
        **beside,
    }


QUESTION, ENCODED = {"type": "text", "text": "what is this"}, base64.b64encode(as_png(1)).decode()


def assert_same_batches(found, expected):
    assert len(found) == len(expected) and "pixel_values" in found[0]
    torch.testing.assert_close(found, expected, atol=0, rtol=0)


@pytest.mark.parametrize(
    "record",
    [
        asking([{"type": "image", "image": "1.png"}, QUESTION]),
        asking([{"type": "image", "bytes": ENCODED}, QUESTION]),
        asking([{"type": "image_url", "image_url": {"url": f"data:image/png;base64,{ENCODED}"}}, QUESTION]),
        asking([{"type": "image", "source": {"type": "base64", "data": ENCODED}}, QUESTION]),
        asking([{"type": "image", "text": None}, QUESTION], images=["1.png"]),
        asking("<image>\nwhat is this", image="1.png"),
        {"question": "what is this", "answer": "red", "image": "1.png"},
    ],
)
def test_spellings_of_an_image(record, llava, tmp_path):
    expected = batches_of(
        config_for(llava, write(tmp_path, [asking([{"type": "image", "path": "1.png"}, QUESTION])]))
    )
    assert_same_batches(batches_of(config_for(llava, write(tmp_path, [record]))), expected)


def test_parquet_a_cache_and_a_turned_photo(llava, tmp_path):
    path = write(tmp_path, [asking([{"type": "image", "path": "1.png"}, QUESTION])])
    expected, parts = batches_of(config_for(llava, path)), [{"type": "image"}, QUESTION]
    messages = [
        {"role": "user", "content": parts},
        {"role": "assistant", "content": [{"type": "text", "text": "red"}]},
    ]
    row = {"messages": json.dumps(messages), "images": [{"bytes": as_png(1), "path": "gone.png"}]}
    pq.write_table(pa.Table.from_pylist([row]), tmp_path / "talks.parquet")
    for _ in range(2):
        config = config_for(llava, tmp_path / "talks.parquet", cache_dir=str(tmp_path / "cache"))
        assert_same_batches(batches_of(config), expected)
    (exif := Image.Exif())[0x0112] = 6
    picture(1).transpose(Image.Transpose.ROTATE_90).save(tmp_path / "1.png", exif=exif)
    assert_same_batches(batches_of(config_for(llava, path)), expected)


@pytest.mark.parametrize(
    ("record", "message"),
    [
        (
            asking([{"type": "image", "path": "gone.png"}]),
            r"line 1: the image .*gone.png can't be read: No such",
        ),
        (asking([{"type": "image", "path": "talks.jsonl"}]), "in no format that is known"),
        (asking([{"type": "image", "url": "https://example.invalid/a.png"}]), "none is fetched"),
        (asking([{"type": "image", "bytes": "?"}]), "base64"),
        (asking([{"type": "image"}]), "places for 1 images, but it lists 0"),
        (asking("<image> <image>", image="0.png"), "places for 2 images, but it lists 1"),
        (asking("what is <image>"), "its text has <image> 1 times"),
        ({"messages": talk(["what"], [0])}, "an answer holds an image"),
    ],
)
def test_bad_images_are_named(record, message, llava, tmp_path):
    with pytest.raises(UserError, match=message):
        batches_of(config_for(llava, write(tmp_path, [record])))


def test_a_model_or_a_template_for_text_refuses_images(llava, tmp_path):
    path, template = (
        write(tmp_path, [{"messages": TALKS[0]}]),
        "{% for m in messages %}{{ m.content }}<end>{% endfor %}",
    )
    with pytest.raises(UserError, match="writes no images"):
        batches_of(config_for(llava, path, chat_template=template))
    save(tmp_path / "text", "llama")
    with pytest.raises(UserError, match=r"takes only text.*model.provider=transformers"):
        batches_of(config_for(tmp_path / "text", path, "llama", tokenizer=str(llava), chat_template=template))


def test_a_shared_cache_tells_folders_apart(llava, tmp_path, monkeypatch):
    pixels = []
    for number in range(2):
        (folder := tmp_path / str(number)).mkdir()
        write(folder, [{"messages": TALKS[0]}])
        picture(number).save(folder / "0.png")
        monkeypatch.chdir(folder)
        pixels.append(
            batches_of(config_for(llava, "talks.jsonl", cache_dir=str(tmp_path / "cache")))[0]["pixel_values"]
        )
    assert not pixels[0].equal(pixels[1])


@pytest.mark.slow
def test_text_alone_leaves_tower_and_projector_and_exports_the_runs_template(tmp_path):
    source = save_with_images(tmp_path / "model", "qwen3_vl")
    path, old = write(tmp_path, [{"messages": TALKS[-1]}]), Processor(str(tmp_path / "model")).chat_template
    config = config_for(tmp_path / "model", path).updated(run_dir=tmp_path / "run", model={"images": False})
    assert batches_of(config)[0]["loss_mask"].sum() == 3  # Through the template that only the processor has.
    assert on_ranks(1, dry_run, config.updated(model={"images": True}), 2)[0].config.model.images
    on_ranks(1, pretrain, config.updated(data={"chat_template": (new := "hello " + old)}))
    export(saved := open_saved_model(str(tmp_path / "run")), tmp_path / "out")
    assert Processor(str(tmp_path / "out")).chat_template == new
    assert list(generate(saved, "hello", Sampling(2), chat=True))
    tensors = load_file(tmp_path / "out/model.safetensors")
    assert all(each.equal(source.get_parameter(name)) == ("visual" in name) for name, each in tensors.items())


def trained_names(config):
    with joined(config) as (config, state):
        return [name for name, each in Trainer(config, state).model.parameters.items() if each.requires_grad]


@pytest.mark.slow
def test_without_images_the_projector_is_frozen(llava):
    [names] = on_ranks(1, trained_names, config_for(llava, "unread").updated(model={"images": False}))
    assert {name.split(".")[1] for name in names} == {"language_model", "weight"}


@pytest.mark.slow
def test_a_recurrent_model_trains_on_conversations_that_are_not_packed(llava, tmp_path):
    save(tmp_path / "model", "mamba")
    path, template = (
        write(tmp_path, [asking("hello")] * 6),
        "{% for m in messages %}{{ m.content }}<end>{% endfor %}",
    )
    config = config_for(tmp_path / "model", path, tokenizer=str(llava), chat_template=template, pack=False)
    assert 0 < on_ranks(1, pretrain, config.updated(run_dir=tmp_path / "run"))[0]["loss"] < 10


def test_keys_of_the_text_model_are_refused_at_the_top(llava):
    with pytest.raises(UserError, match=r"num_hidden_layers has no effect.*text_config"):
        Config.from_dict({"model": {"init_from": str(llava), "config": {"num_hidden_layers": 1}}})


def test_without_packing_each_conversation_has_a_sample(llava, tmp_path):
    path = write(tmp_path, [{"messages": each} for each in TALKS])
    assert (
        len(batches_of(config_for(llava, path)))
        < len(batches_of(config_for(llava, path, pack=False)))
        == len(TALKS)
    )


@pytest.mark.slow
def test_the_tower_counts_in_the_first_stages_balance(llava, tmp_path):
    deep = {"text_config": {"num_hidden_layers": 16}, "vision_config": {"num_hidden_layers": 24}}
    config = config_for(llava, "unread").updated(model={"config": deep}, parallel={"pp": 2})
    firsts = [
        len(stage_layers(with_model_sizes(config.updated(model=model)))[0])
        for model in ({"images": False}, {"freeze": ["*.vision_tower"]}, {})
    ]
    assert firsts[0] > firsts[1] > firsts[2]


@pytest.mark.slow
def test_the_example_learns_to_name_shapes(tmp_path):
    example = runpy.run_path(str(ROOT / "examples/name_shapes.py"))
    example["prepare"](tmp_path)
    on_ranks(2, pretrain, Config.load(tmp_path / "config.yaml").updated(data={"workers": 1}))
    export(open_saved_model(str(tmp_path / "run")), tmp_path / "trained")
    assert example["ask"](tmp_path / "trained") >= 0.9
