import torch

from megaloom.core.kernels.ordering import compile_in_order
from megaloom.core.torch_private import EffectType, inductor_config

calls = []


@torch.library.custom_op("test_ordering::start", mutates_args=())
def start(sent: torch.Tensor) -> None:
    calls.append("start")


@torch.library.custom_op("test_ordering::finish", mutates_args=())
def finish(like: torch.Tensor) -> torch.Tensor:
    calls.append("finish")
    return like.clone()


start.register_fake(lambda _: None)
finish.register_fake(torch.empty_like)
start.register_effect(EffectType.ORDERED)
finish.register_effect(EffectType.ORDERED)


def exchange(rows):
    """Fusing the two sums puts the second operation first, unless something holds their order."""
    sent = rows + 1
    start(sent)
    return sent + finish(rows), sent


@inductor_config.patch(force_disable_caches=True)
def test_a_compiled_graph_keeps_the_order_of_effects():
    total, _ = compile_in_order(exchange, fullgraph=True)(torch.ones(8))
    assert calls == ["start", "finish"] and total.tolist() == [3] * 8
