"""transformers' models under other frameworks. Runs under torchrun, and prints a line after each step."""

import argparse
import itertools
import json
import os
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.pipelining import PipelineStage, Schedule1F1B
from torch.distributed.tensor import DTensor, Replicate
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    RowwiseParallel,
    loss_parallel,
    parallelize_module,
)
from torch.nn.parallel import DistributedDataParallel
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedModel

from benchmarks.workload import WORKLOADS, Workload

Step = Callable[[list[Tensor]], Tensor]


def build_model(keys: dict[str, Any], compiled: bool, experts: str | None) -> PreTrainedModel:
    config = AutoConfig.for_model(**keys)
    model = AutoModelForCausalLM.from_config(config, experts_implementation=experts)
    if compiled:
        for layer in model.model.layers:
            layer.compile()
        model.loss_function = torch.compile(model.loss_function)
    return model


def computing_in(dtype: torch.dtype) -> AbstractContextManager[object]:
    return torch.autocast("cpu", torch.bfloat16, enabled=dtype == torch.bfloat16)


def adamw(model: nn.Module) -> torch.optim.AdamW:
    return torch.optim.AdamW(model.parameters(), 3e-4, (0.9, 0.95), weight_decay=0.1, fused=True)


def update(model: nn.Module, optimizer: torch.optim.Optimizer) -> None:
    nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=True)
    optimizer.step()
    optimizer.zero_grad()


def ddp(model: PreTrainedModel, workload: Workload, dtype: torch.dtype, sharded: bool) -> Step:
    wrapped = DistributedDataParallel(model, gradient_as_bucket_view=True, broadcast_buffers=False)
    optimizer = adamw(model)

    def step(batches: list[Tensor]) -> Tensor:
        for tokens in batches:
            with nullcontext() if tokens is batches[-1] else wrapped.no_sync():
                with computing_in(dtype):
                    loss = wrapped(tokens, labels=tokens).loss
                (loss / len(batches)).backward()
        update(model, optimizer)
        return loss

    return step


def fsdp2(model: PreTrainedModel, workload: Workload, dtype: torch.dtype, sharded: bool) -> Step:
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    policy = MixedPrecisionPolicy(dtype, torch.float32)
    for layer in model.model.layers:
        fully_shard(layer, mesh=mesh, mp_policy=policy, reshard_after_forward=sharded)
    root = fully_shard(model, mesh=mesh, mp_policy=policy)
    optimizer = adamw(model)

    def step(batches: list[Tensor]) -> Tensor:
        for tokens in batches:
            # Where memory need not be sharded, communicate once a step.
            root.set_requires_gradient_sync(sharded or tokens is batches[-1])
            root.set_reshard_after_backward(sharded or tokens is batches[-1])
            loss = model(tokens, labels=tokens).loss
            (loss / len(batches)).backward()
        update(model, optimizer)
        return loss

    return step


def deepspeed(model: PreTrainedModel, workload: Workload, dtype: torch.dtype, sharded: bool) -> Step:
    os.environ["DS_ACCELERATOR"] = "cpu"
    from deepspeed import initialize

    config = {
        "train_batch_size": workload.global_batch,
        "train_micro_batch_size_per_gpu": workload.micro_batch,
        "gradient_clipping": 1.0,
        "bf16": {"enabled": dtype == torch.bfloat16},
        "zero_optimization": {"stage": 3 if sharded else 1, "reduce_bucket_size": 2**24},
        "steps_per_print": 10**9,
    }
    if sharded:
        # Its default would keep every parameter of a model this small gathered.
        config["zero_optimization"] |= {"stage3_max_reuse_distance": 0, "stage3_prefetch_bucket_size": 2**22}
    engine = initialize(model=model, optimizer=adamw(model), config=config)[0]

    def step(batches: list[Tensor]) -> Tensor:
        for tokens in batches:
            loss = engine(tokens, labels=tokens).loss
            engine.backward(loss)
            engine.step()
        return loss

    return step


def dtensor(model: PreTrainedModel, workload: Workload, dtype: torch.dtype, sharded: bool) -> Step:
    columns = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj", "mlp.gate_proj", "mlp.up_proj")
    plan = {f"model.layers.*.{name}": ColwiseParallel() for name in columns}
    plan |= {f"model.layers.*.{name}": RowwiseParallel() for name in ("self_attn.o_proj", "mlp.down_proj")}
    plan |= {
        "model.embed_tokens": RowwiseParallel(input_layouts=Replicate()),
        "lm_head": ColwiseParallel(use_local_output=False),
    }
    parallelize_module(model, init_device_mesh("cpu", (dist.get_world_size(),)), plan)
    # A compiled layer can't hand a gradient back to a collective that is still in flight.
    model.model.embed_tokens.register_forward_hook(lambda _, __, output: output + 0)
    if workload.tied:
        model.lm_head.weight = model.model.embed_tokens.weight
    # Fused kernels take either kind of tensor, but no mix.
    kinds = [
        nn.ParameterList(p for p in model.parameters() if isinstance(p, DTensor) == split)
        for split in (True, False)
    ]
    optimizers = [adamw(kind) for kind in kinds]

    def step(batches: list[Tensor]) -> Tensor:
        for tokens in batches:
            with loss_parallel():
                with computing_in(dtype):
                    logits = model(tokens).logits
                loss = token_loss(logits, tokens)
                (loss / len(batches)).backward()
        split, whole = (nn.utils.get_total_norm([p.grad for p in kind], foreach=True) for kind in kinds)
        norm = torch.hypot(split.full_tensor(), whole)
        for kind, optimizer in zip(kinds, optimizers, strict=True):
            clip_and_step(kind, optimizer, norm)
        return loss.to_local()

    return step


class Half(nn.Module):
    """The layers up to the cut with the embedding, or the rest with the head. The cut evens out their FLOPs."""

    def __init__(
        self, model: PreTrainedModel, workload: Workload, dtype: torch.dtype, is_first: bool
    ) -> None:
        super().__init__()
        head = model.lm_head.weight.numel() / sum(p.numel() for p in model.model.layers[0].parameters())
        cut = min(round((workload.layers + head) / 2), workload.layers)
        self.before = model.model.embed_tokens if is_first else nn.Identity()
        self.layers = model.model.layers[:cut] if is_first else model.model.layers[cut:]
        self.after = nn.Identity() if is_first else nn.Sequential(model.model.norm, model.lm_head)
        self.rotary, self.dtype = model.model.rotary_emb, dtype

    def forward(self, inputs: Tensor) -> Tensor:
        with computing_in(self.dtype):
            hidden = self.before(inputs)
            angles = self.rotary(hidden, torch.arange(hidden.shape[1])[None])
            for layer in self.layers:
                hidden = layer(hidden, position_embeddings=angles)
            return self.after(hidden)


def pipelining(model: PreTrainedModel, workload: Workload, dtype: torch.dtype, sharded: bool) -> Step:
    rank = dist.get_rank()
    half = Half(model, workload, dtype, is_first=rank == 0)
    stage, optimizer = PipelineStage(half, rank, 2, torch.device("cpu")), adamw(half)
    loss = torch.compile(token_loss) if half.layers[0]._compiled_call_impl else token_loss
    schedule = Schedule1F1B(stage, workload.global_batch // workload.micro_batch, loss)

    def step(batches: list[Tensor]) -> Tensor:
        if rank == 0:
            schedule.step(torch.cat(batches))
        else:
            schedule.step(target=torch.cat(batches), return_outputs=False)
        squares = nn.utils.get_total_norm([p.grad for p in half.parameters()], foreach=True).square()
        dist.all_reduce(squares)
        clip_and_step(half, optimizer, squares.sqrt())
        return squares

    return step


def token_loss(logits: Tensor, tokens: Tensor) -> Tensor:
    return F.cross_entropy(logits.flatten(0, 1).float(), tokens.roll(-1, 1).flatten())


def clip_and_step(model: nn.Module, optimizer: torch.optim.Optimizer, norm: Tensor) -> None:
    gradients = [p.grad.to_local() if isinstance(p, DTensor) else p.grad for p in model.parameters()]
    torch._foreach_mul_(gradients, (1 / (norm + 1e-6)).clamp(max=1))
    optimizer.step()
    optimizer.zero_grad()


DATA_PARALLEL = {"ddp": ddp, "fsdp2": fsdp2, "deepspeed": deepspeed}
PEERS = DATA_PARALLEL | {"dtensor": dtensor, "pipelining": pipelining}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peer", choices=PEERS)
    # Given as text, so that none of megaloom counts in a peer's memory.
    parser.add_argument("config", type=json.loads, help="the model's config.json")
    parser.add_argument("--workload", choices=WORKLOADS, default="reference")
    parser.add_argument("--precision", choices=["bf16", "fp32"], default="bf16")
    parser.add_argument("--sharded", action="store_true", help="shard the parameters too")
    parser.add_argument("--compile", action="store_true")
    parser.add_argument("--experts", help="transformers' implementation of them")
    args = parser.parse_args()

    dist.init_process_group("gloo", timeout=timedelta(hours=2))
    workload = WORKLOADS[args.workload]
    torch.manual_seed(0)
    dtype = torch.bfloat16 if args.precision == "bf16" else torch.float32
    step = PEERS[args.peer](
        build_model(args.config, args.compile, args.experts), workload, dtype, args.sharded
    )
    dp_rank, dp = (dist.get_rank(), dist.get_world_size()) if args.peer in DATA_PARALLEL else (0, 1)
    torch.manual_seed(dp_rank)
    for number in itertools.count(1):
        tokens = torch.randint(workload.vocab, (workload.global_batch // dp, workload.length))
        step([part.clone() for part in tokens.split(workload.micro_batch)]).item()
        if dist.get_rank() == 0:
            print(f"step {number}", flush=True)


if __name__ == "__main__":
    main()
