"""Tiny models of transformers, in folders as their makers would save them."""

import json

import tokenizers
import torch
import transformers

from megaloom import Config
from megaloom.training.config.config_file import merge

SIZES = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4, "num_hidden_layers": 3}
SIZES |= {
    "num_key_value_heads": 2,
    "vocab_size": 61,
    "pad_token_id": None,
    "bos_token_id": 1,
    "eos_token_id": 0,
}
_SPARSE = {"num_local_experts": 4, "num_experts_per_tok": 2}
_KEYS = {
    "olmo2": SIZES,
    "llama": SIZES,
    "lfm2": SIZES | {"num_hidden_layers": 3},
    "granite": SIZES | {"logits_scaling": 4.0, "tie_word_embeddings": True},
    "gemma2": SIZES | {"head_dim": 8, "sliding_window": 4, "final_logit_softcapping": 0.5},
    "mixtral": SIZES | _SPARSE,
    "gpt_oss": SIZES | _SPARSE | {"head_dim": 8, "sliding_window": 4},
    "gpt2": {"n_embd": 32, "n_head": 4, "n_layer": 2, "n_positions": 64, "vocab_size": 61}
    | dict.fromkeys(("attn_pdrop", "embd_pdrop", "resid_pdrop", "bos_token_id", "eos_token_id"), 0),
    "mamba": {"hidden_size": 32, "num_hidden_layers": 2, "vocab_size": 61, "state_size": 4},
}


def keys_of(kind, **changes):
    return {"model_type": kind, **_KEYS[kind], **changes}


def with_noise(model):
    torch.manual_seed(0)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(torch.randn_like(parameter), alpha=0.1)
    return model


def save(folder, kind, **changes):
    config = transformers.AutoConfig.for_model(**keys_of(kind, **changes))
    model = with_noise(transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager"))
    model.save_pretrained(folder)
    return model.eval()


def config_of(kind, **sections):
    model = {"provider": "transformers", "config": keys_of(kind) if isinstance(kind, str) else kind}
    train = {"steps": 2, "global_batch_size": 4, "micro_batch_size": 2, "precision": "fp32"}
    return Config.from_dict(merge({"model": model, "data": {"seq_length": 16}, "train": train}, sections))


WORDS = ["what", "is", "this", "and", "that", "red", "blue", "both", "hello", "there"]
_TEXT = {key: value for key, value in SIZES.items() if not key.endswith("token_id")} | {"head_dim": 16}
_VISION = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 2, "num_hidden_layers": 2}
_VISION |= {"image_size": 16, "patch_size": 4}


def _tokenizer(special, **names):
    special = ["<pad>", "<end>", "<user>", "<assistant>", *special]
    ids = {word: number for number, word in enumerate([*WORDS, *special])}
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel(ids, "<pad>"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    backend.add_special_tokens(special)
    options = {"eos_token": "<end>", "pad_token": "<pad>", "extra_special_tokens": names}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, **options), ids


def _template(image):
    return (
        "{% for message in messages %}{{ '<' + message.role + '>' }}{% for part in message.content %}"
        f"{{{{ '{image}' if part.type == 'image' else ' ' + part.text + ' ' }}}}"
        "{% endfor %}<end>{% endfor %}{{ '<assistant>' if add_generation_prompt }}"
    )


def _llava(folder):
    """Its tokenizer adds a begin token, and its template does not."""
    tokenizer, ids = _tokenizer(["<image>", "<s>"])
    tokenizer.bos_token = "<s>"
    begins = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", ids["<s>"])])
    tokenizer.backend_tokenizer.post_processor = begins
    pixels = transformers.CLIPImageProcessorPil(size={"shortest_edge": 16}, crop_size=16)
    how = {"patch_size": 4, "num_additional_image_tokens": 1, "vision_feature_select_strategy": "default"}
    transformers.LlavaProcessor(pixels, tokenizer, chat_template=_template("<image>"), **how).save_pretrained(
        folder
    )
    vision, text = {"model_type": "clip_vision_model", **_VISION}, {"model_type": "llama", **_TEXT}
    return transformers.LlavaConfig(vision_config=vision, text_config=text, image_token_index=ids["<image>"])


def _gemma3(folder):
    names = {"boi_token": "<boi>", "eoi_token": "<eoi>", "image_token": "<soft>"}
    tokenizer, ids = _tokenizer(names.values(), **names)
    pixels = transformers.Gemma3ImageProcessorPil(size={"height": 16, "width": 16})
    transformers.Gemma3Processor(pixels, tokenizer, _template("<boi>"), image_seq_length=4).save_pretrained(
        folder
    )
    kinds = ["sliding_attention", "full_attention", "sliding_attention"]
    text = _TEXT | {"sliding_window": 3, "layer_types": kinds, "pad_token_id": ids["<pad>"]}
    named = {f"{name}_index": ids[token] for name, token in names.items()}
    return transformers.Gemma3Config(text_config=text, vision_config=_VISION, mm_tokens_per_image=4, **named)


def _qwen3_vl(folder):
    """Written by hand, since the class can't be made without torchvision."""
    special = ["<|vision_start|>", "<|image_pad|>", "<|vision_end|>", "<|video_pad|>"]
    tokenizer, ids = _tokenizer(special)
    tokenizer.save_pretrained(folder)
    pixels = {"image_processor_type": "Qwen2VLImageProcessor", "processor_class": "Qwen3VLProcessor"}
    pixels |= {"patch_size": 4, "merge_size": 2, "size": {"shortest_edge": 64, "longest_edge": 1024}}
    (folder / "preprocessor_config.json").write_text(json.dumps(pixels))
    (folder / "chat_template.json").write_text(json.dumps({"chat_template": _template("".join(special[:3]))}))
    vision = {"depth": 3, "hidden_size": 32, "intermediate_size": 48, "num_heads": 2, "patch_size": 4}
    vision |= {"out_hidden_size": 32, "num_position_embeddings": 16, "deepstack_visual_indexes": [0, 1]}
    rope = {
        "rope_type": "default",
        "rope_theta": 100.0,
        "mrope_section": [4, 2, 2],
        "mrope_interleaved": True,
    }
    names = ("vision_start_token_id", "image_token_id", "vision_end_token_id", "video_token_id")
    named = {name: ids[token] for name, token in zip(names, special, strict=True)}
    return transformers.Qwen3VLConfig(
        text_config=_TEXT | {"rope_parameters": rope}, vision_config=vision, **named
    )


WITH_IMAGES = {"llava": _llava, "gemma3": _gemma3, "qwen3_vl": _qwen3_vl}


def save_with_images(folder, kind):
    config = WITH_IMAGES[kind](folder)
    model = with_noise(
        transformers.AutoModelForImageTextToText.from_config(config, attn_implementation="eager")
    )
    model.save_pretrained(folder)
    return model
