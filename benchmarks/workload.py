"""The model and batch that every contender trains."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Workload:
    layers: int = 8
    hidden: int = 512
    heads: int = 8
    kv_heads: int = 4
    ffn: int = 1408
    vocab: int = 16384
    length: int = 256
    micro_batch: int = 4
    global_batch: int = 16
    tied: bool = True
    experts: int = 0
    family: dict[str, object] = field(default_factory=dict)
    """A provider other than Llama or Mixtral, and its own fields."""

    @property
    def tokens_per_step(self) -> int:
        return self.global_batch * self.length


# The proportions of DeepSeek-V3 and Qwen3.5-35B-A3B at a width of 512, with all of their 256 experts.
_EXPERTS = {"top_k": 8, "expert_ffn_size": 128}
_LATENT = {"head_size": 96, "rotary_head_size": 32, "value_size": 64, "kv_rank": 128, "query_rank": 192}
_DEEPSEEK = {"provider": "deepseek_v3", "expert_groups": 8, "top_groups": 4, **_LATENT, **_EXPERTS}
_DELTA_NET = {
    "recurrent_heads": 16,
    "recurrent_key_heads": 8,
    "recurrent_key_size": 64,
    "recurrent_value_size": 64,
}
_QWEN = {"provider": "qwen3_5", "head_size": 128, **_DELTA_NET}

WORKLOADS = {
    "reference": Workload(),
    "sparse": Workload(layers=4, experts=8),
    # Its traffic is the experts'. A large tied embedding's gradient would be a quarter of it, and can't be hidden.
    "sparse-accumulated": Workload(layers=4, experts=8, ffn=704, vocab=2048, micro_batch=2, global_batch=64),
    "deepseek": Workload(layers=4, kv_heads=8, vocab=8192, tied=False, experts=256, family=_DEEPSEEK),
    "qwen3.5": Workload(layers=4, kv_heads=2, family=_QWEN),
    "qwen3.5-sparse": Workload(
        layers=4, kv_heads=2, tied=False, experts=256, family=_QWEN | _EXPERTS | {"provider": "qwen3_5_moe"}
    ),
    "untied": Workload(tied=False),
    "long": Workload(length=2048, vocab=49152, micro_batch=1, global_batch=2),
    "smoke": Workload(layers=2, hidden=32, heads=4, kv_heads=2, ffn=64, vocab=128, length=16),
}


def model_section(workload: Workload) -> dict[str, object]:
    return {
        "provider": "mixtral" if workload.experts else "llama",
        "num_experts": workload.experts,
        "num_layers": workload.layers,
        "hidden_size": workload.hidden,
        "num_heads": workload.heads,
        "num_kv_heads": workload.kv_heads,
        "ffn_size": workload.ffn,
        "vocab_size": workload.vocab,
        "tie_embeddings": workload.tied,
        **workload.family,
    }
