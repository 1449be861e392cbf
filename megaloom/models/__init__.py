"""Transformer blocks and the providers that assemble them."""

from megaloom.models.families.bert import BertProvider
from megaloom.models.families.deepseek import DeepseekV3Provider
from megaloom.models.families.gemma import Gemma3Provider
from megaloom.models.families.glm import Glm4MoEProvider
from megaloom.models.families.gpt import GPTProvider
from megaloom.models.families.gpt_oss import GptOssProvider
from megaloom.models.families.llama import LlamaProvider
from megaloom.models.families.mistral import MistralProvider
from megaloom.models.families.mixtral import MixtralProvider
from megaloom.models.families.nemotron import NemotronHProvider
from megaloom.models.families.qwen import Qwen2Provider, Qwen3MoEProvider, Qwen3Provider
from megaloom.models.families.qwen_hybrid import Qwen3NextProvider, Qwen35MoEProvider, Qwen35Provider
from megaloom.models.families.t5 import T5Provider
from megaloom.models.layer_config import LayerConfig
from megaloom.models.layers.attention import Attention
from megaloom.models.layers.block import Block
from megaloom.models.layers.experts import MoE
from megaloom.models.layers.mlp import MLP
from megaloom.models.layers.norm import Norm
from megaloom.models.layers.rotary import Rotary
from megaloom.models.provider import ModelProvider
from megaloom.models.stage_plan import Layer, StagePlan
from megaloom.models.token_batch import TokenBatch
from megaloom.models.transformer import Transformer

__all__ = [
    "MLP",
    "Attention",
    "BertProvider",
    "Block",
    "DeepseekV3Provider",
    "GPTProvider",
    "Gemma3Provider",
    "Glm4MoEProvider",
    "GptOssProvider",
    "Layer",
    "LayerConfig",
    "LlamaProvider",
    "MistralProvider",
    "MixtralProvider",
    "MoE",
    "ModelProvider",
    "NemotronHProvider",
    "Norm",
    "Qwen2Provider",
    "Qwen3MoEProvider",
    "Qwen3NextProvider",
    "Qwen3Provider",
    "Qwen35MoEProvider",
    "Qwen35Provider",
    "Rotary",
    "StagePlan",
    "T5Provider",
    "TokenBatch",
    "Transformer",
]
