"""The model and batch that every contender trains."""

from dataclasses import dataclass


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

    @property
    def tokens_per_step(self) -> int:
        return self.global_batch * self.length


WORKLOADS = {
    "reference": Workload(),
    "sparse": Workload(layers=4, experts=8),
    # Its traffic is the experts'. A large tied embedding's gradient would be a quarter of it, and can't be hidden.
    "sparse-accumulated": Workload(layers=4, experts=8, ffn=704, vocab=2048, micro_batch=2, global_batch=64),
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
    }
