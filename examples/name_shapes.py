"""Teaches a tiny LLaVA to name the shapes that this script draws.

    python examples/name_shapes.py prepare shapes
    megaloom train shapes/config.yaml --nproc 2
    megaloom export shapes/run shapes/trained
    python examples/name_shapes.py ask shapes/trained

The last command uses plain transformers, on pictures that the run never saw.
"""

import argparse
import json
import random
from pathlib import Path

import tokenizers
import torch
import transformers
import yaml
from PIL import Image, ImageDraw

SHAPES, COLOURS = ("circle", "square", "triangle"), ("red", "green", "blue")
SIZE, QUESTION = 32, "what is this ?"
TEMPLATE = (
    "{% for message in messages %}{{ '<' + message.role + '>' }}"
    "{% for part in message.content %}{{ '<image>' if part.type == 'image' else ' ' + part.text }}{% endfor %}"
    "<end>{% endfor %}{{ '<assistant>' if add_generation_prompt }}"
)


def draw(generator: random.Random) -> tuple[Image.Image, str]:
    shape, colour, side = generator.choice(SHAPES), generator.choice(COLOURS), generator.randrange(32, 65)
    image = Image.new("RGB", (side, side), "black")
    radius = side * generator.uniform(0.34, 0.42)
    x, y = (side / 2 + generator.uniform(-0.04, 0.04) * side for _ in range(2))
    pen, box = ImageDraw.Draw(image), (x - radius, y - radius, x + radius, y + radius)
    if shape == "triangle":
        pen.polygon([(x, box[1]), box[2:], (box[0], box[3])], colour)
    else:
        (pen.ellipse if shape == "circle" else pen.rectangle)(box, colour)
    return image, f"a {colour} {shape}"


def write_model(folder: Path) -> None:
    """A config and a processor, and no weights."""
    special = ["<pad>", "<end>", "<image>", "<user>", "<assistant>"]
    words = [*special, "a", *QUESTION.split(), *SHAPES, *COLOURS]
    backend = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({word: i for i, word in enumerate(words)}, "<pad>")
    )
    backend.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    backend.add_special_tokens(special)
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token="<end>", pad_token="<pad>"
    )
    pixels = transformers.CLIPImageProcessorPil(size={"shortest_edge": SIZE}, crop_size=SIZE)
    how = {"patch_size": 8, "num_additional_image_tokens": 1, "vision_feature_select_strategy": "default"}
    transformers.LlavaProcessor(pixels, tokenizer, chat_template=TEMPLATE, **how).save_pretrained(folder)
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4, "num_hidden_layers": 2}
    transformers.LlavaConfig(
        vision_config={"model_type": "clip_vision_model", "image_size": SIZE, "patch_size": 8, **sizes},
        text_config={"model_type": "llama", "vocab_size": len(words), "eos_token_id": 1, **sizes},
        image_token_index=words.index("<image>"),
        vision_feature_layer=-1,
    ).save_pretrained(folder)


def prepare(folder: Path, count: int = 600) -> None:
    write_model(folder / "model")
    (folder / "images").mkdir()
    generator = random.Random(0)
    with (folder / "conversations.jsonl").open("w") as file:
        for number in range(count):
            image, answer = draw(generator)
            image.save(folder / (name := f"images/{number}.png"))
            asked = [{"type": "image", "path": name}, {"type": "text", "text": QUESTION}]
            messages = [{"role": "user", "content": asked}, {"role": "assistant", "content": answer}]
            print(json.dumps({"messages": messages}), file=file)
    config = {
        "run_dir": str(folder / "run"),
        "model": {"config_from": str(folder / "model")},
        "data": {
            "conversations": [str(folder / "conversations.jsonl")],
            "tokenizer": str(folder / "model"),
            "seq_length": 112,
            "split": "95,5,0",
        },
        "train": {
            "steps": 200,
            "global_batch_size": 8,
            "micro_batch_size": 4,
            "eval_interval": 100,
            "log_interval": 20,
        },
        "optimizer": {"lr": 0.002, "warmup_steps": 20},
    }
    (folder / "config.yaml").write_text(yaml.safe_dump(config))


@torch.no_grad()
def ask(folder: Path, count: int = 50) -> float:
    processor = transformers.AutoProcessor.from_pretrained(folder)
    model = transformers.AutoModelForImageTextToText.from_pretrained(folder)
    question = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": QUESTION}]}]
    prompt, generator, right = (
        processor.apply_chat_template(question, add_generation_prompt=True),
        random.Random(1),
        0,
    )
    for image, truth in (draw(generator) for _ in range(count)):
        inputs = processor(text=prompt, images=image, return_tensors="pt")
        tokens = model.generate(**inputs, max_new_tokens=4)[0, inputs.input_ids.shape[1] :]
        right += processor.decode(tokens, skip_special_tokens=True) == truth
    print(f"It names {right} of {count} new pictures.")
    return right / count


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("command", choices=["prepare", "ask"])
    parser.add_argument("folder", type=Path)
    args = parser.parse_args()
    {"prepare": prepare, "ask": ask}[args.command](args.folder)
