"""Writes checkpoints as Megatron does, in one process. It shares no table with the reader."""

import ast
import io
import itertools
import json
import math
import warnings
from argparse import Namespace
from contextlib import suppress
from functools import partial
from typing import NamedTuple

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, MetadataIndex, TensorProperties
from torch.distributed.checkpoint.planner import SavePlan, TensorWriteData, WriteItem, WriteItemType

MOMENTS = ("exp_avg", "exp_avg_sq")
FLAT = ("param", *MOMENTS)
_DEFAULTS = """--tensor-model-parallel-size 1 --pipeline-model-parallel-size 1 --expert-model-parallel-size 1
    --virtual-pipeline-model-parallel-size 1 --data-parallel-size 2 --transformer-impl local --ckpt-format torch_dist
    --position-embedding-type learned_absolute --optimizer adam --adam-beta1 0.9 --adam-beta2 0.999 --adam-eps 1e-8
    --clip-grad 1.0 --weight-decay 0.01 --seed 1234 --moe-layer-freq 1 --null-tokenizer-eod-id None"""


class Flags(Namespace):
    def __getattr__(self, name):
        return None


def stored_args(flags):
    values = {}
    for name, *words in map(str.split, f"{_DEFAULTS} {flags}".split("--")[1:]):
        value = " ".join(words) or True
        with suppress(ValueError, SyntaxError):
            value = ast.literal_eval(value)
        values[name.replace("-", "_")] = value
    values["add_bias_linear"] = not values.pop("disable_bias_linear", False)
    return Flags(**values, padded_vocab_size=values["vocab_size"])


class Entry(NamedTuple):
    """One of a rank's tensors."""

    name: str
    ours: str
    cut: int | None = None
    key: str | None = None
    """Its name in torch_dist, if that is another."""
    index: tuple = ()
    """Its place on that key's axes of layers and experts, each with the axis's length."""
    expert: int | None = None

    @property
    def is_trained(self):
        return not self.name.endswith("expert_bias")


class Writer:
    """`read(section, name)` gives our tensor of that name, whose shape is in `shapes`."""

    def __init__(self, flags, shapes, read, step, release=20):
        args = self.args = stored_args(flags)
        self.shapes, self.read, self.step, self.release = shapes, read, step, release
        self.tp, self.pp = args.tensor_model_parallel_size, args.pipeline_model_parallel_size
        self.ep, self.vpp = args.expert_model_parallel_size, args.virtual_pipeline_model_parallel_size
        self.ranks = list(itertools.product(range(self.tp), range(self.pp), range(self.ep)))
        self.is_fused = args.transformer_impl == "transformer_engine"
        self.dtype = torch.bfloat16 if args.bf16 else torch.float32

    def write(self, folder, **common):
        """Into Megatron's --save folder. Returns the iteration's."""
        path, samples = folder / f"iter_{self.step:07d}", self.step * self.args.global_batch_size
        path.mkdir(parents=True)
        newer = {"megatron_fsdp_version": 1} if self.release >= 20 else {}
        args = Namespace(**vars(self.args), **newer, consumed_train_samples=samples, iteration=0)
        schedule = {"max_lr": args.lr, "min_lr": 0.0, "lr_decay_style": "linear", "end_wd": args.weight_decay}
        schedule |= {"lr_warmup_steps": 0, "lr_decay_steps": args.train_iters * args.global_batch_size}
        common |= {
            "args": args,
            "iteration": self.step,
            "opt_param_scheduler": schedule | {"num_steps": samples},
        }
        (self._legacy if args.ckpt_format == "torch" else self._torch_dist)(path, common)
        (folder / "latest_checkpointed_iteration.txt").write_text(str(self.step))
        return path

    # What each rank registers, in its order.

    def _chunk(self, stage, chunk, expert_rank):
        part, parts = chunk * self.pp + stage, self.pp * self.vpp
        count = self.args.num_layers // parts
        if part == 0:
            yield from self._module("embedding.word_embeddings.", "embedding", 0)
            yield from self._module("embedding.position_embeddings.", "positions")
        for local, layer in enumerate(range(part * count, (part + 1) * count)):
            is_stacked = self.args.moe_layer_freq == 1
            for entry in self._layer(f"layers.{layer}.", expert_rank):
                yield entry._replace(
                    name=f"decoder.layers.{local}.{entry.name}",
                    key=f"decoder.layers.{'' if is_stacked else f'{layer}.'}{entry.key or entry.name}",
                    index=((layer, self.args.num_layers),) * is_stacked + entry.index,
                )
        if part == parts - 1:
            yield from self._module("decoder.final_layernorm.", "final_norm")
            yield from self._module("output_layer.", "head", 0)
            if self.pp > 1 and "head.weight" not in self.shapes:
                yield Entry("output_layer.weight", "embedding.weight", 0, "embedding.word_embeddings.weight")

    def _module(self, name, ours, cut=None, key=None):
        return [
            Entry(
                name + leaf, f"{ours}.{leaf}", None if (leaf, cut) == ("bias", 1) else cut, key and key + leaf
            )
            for leaf in ("weight", "bias")
            if f"{ours}.{leaf}" in self.shapes
        ]

    def _layer(self, prefix, expert_rank):
        def module(name, ours, cut=None, key=None):
            return self._module(name, prefix + ours, cut, key)

        def attention(name, ours, cut=None):
            return module(f"self_attention.{name}", f"attention.{ours}", cut)

        is_latent, qkv_norm = self.args.multi_latent_attention, "self_attention.linear_qkv.layer_norm_"
        is_sparse, fc1_norm = f"{prefix}mlp.router.weight" in self.shapes, "mlp.linear_fc1.layer_norm_"
        renames = not (is_latent or self.is_fused)
        if is_latent or not self.is_fused:
            yield from module("input_layernorm.", "attention_norm", key=renames and qkv_norm)
        yield from attention("linear_proj.", "output", 1)
        if not is_latent:
            yield from module(qkv_norm, "attention_norm") * self.is_fused + attention("linear_qkv.", "qkv", 0)
            yield from attention("q_layernorm.", "query_norm") + attention("k_layernorm.", "key_norm")
        else:
            for short, ours in (("q", "query"), ("kv", "kv")):
                down = attention(f"linear_{short}_down_proj.", f"{ours}_down", None if self.is_fused else 0)
                yield from (
                    down + attention(f"linear_{short}_up_proj.layer_norm_", f"{ours}_norm") * self.is_fused
                )
                yield from attention(f"linear_{short}_{'up_' * bool(down)}proj.", ours, 0)
            if not self.is_fused:
                yield from attention("q_layernorm.", "query_norm") + attention("kv_layernorm.", "kv_norm")
        mlp_norm = fc1_norm if self.is_fused and not is_sparse else "pre_mlp_layernorm."
        yield from module(mlp_norm, "mlp_norm", key=renames and fc1_norm)
        pair = module("mlp.linear_fc1.", "mlp.up", 0) + module("mlp.linear_fc2.", "mlp.down", 1)
        if not is_sparse:
            yield from pair
            return
        yield Entry("mlp.router.weight", f"{prefix}mlp.router.weight")
        if self.args.moe_router_enable_expert_bias:
            yield Entry("mlp.router.expert_bias", f"{prefix}mlp.router.bias")
        yield from self._experts(pair, expert_rank)
        yield from module("mlp.shared_experts.linear_fc1.", "mlp.shared.up", 0)
        yield from module("mlp.shared_experts.linear_fc2.", "mlp.shared.down", 1)

    def _experts(self, pair, expert_rank):
        total, is_grouped = self.args.num_experts, self.is_fused and bool(self.args.moe_grouped_gemm)
        order = list(itertools.product(range(total // self.ep), pair))
        for local, entry in sorted(order, key=lambda each: is_grouped and "fc2" in each[1].name):
            expert, leaf = expert_rank * total // self.ep + local, entry.name.removeprefix("mlp.")
            name = f"mlp.experts.{leaf}{local}" if is_grouped else f"mlp.experts.local_experts.{local}.{leaf}"
            yield entry._replace(
                name=name, key=f"mlp.experts.experts.{leaf}", index=((expert, total),), expert=expert
            )

    def _shape(self, entry, tp):
        shape = self.shapes[entry.ours][entry.expert is not None :]
        return [size // tp if dim == entry.cut else size for dim, size in enumerate(shape)]

    def _halves(self, entry):
        return 2 if self.args.swiglu and ".up." in entry.ours else 1

    def _slice(self, section, entry, rank):
        """`section` is `model`, or one of `FLAT`."""
        values = self.read("param" if section == "model" else section, entry.ours)
        values = values if entry.expert is None else values[entry.expert]
        if ".qkv." in entry.ours:
            heads = self.args.num_attention_heads
            groups = self.args.num_query_groups or heads
            kinds = values.unflatten(0, (heads + 2 * groups, -1)).split([heads, groups, groups])
            values = torch.cat([kind.unflatten(0, (groups, -1)) for kind in kinds], 1).flatten(0, 2)
        if entry.cut is not None:
            halves = values.chunk(self._halves(entry))
            values = torch.cat([half.chunk(self.tp, entry.cut)[rank] for half in halves])
        return values.to(self.dtype if section == "model" and entry.is_trained else values.dtype, copy=True)

    # The optimizers.

    def _optimizers(self, stage, expert_rank):
        """For each, the entries of each chunk."""
        chunks = [list(self._chunk(stage, chunk, expert_rank)) for chunk in range(self.vpp)]
        kinds = [(False,), (True,)] if self.ep > 1 else [(False, True)]
        return [
            [[e for e in chunk if e.is_trained and (e.expert is not None) in kind] for chunk in chunks]
            for kind in kinds
        ]

    def _buckets(self, entries, may_close):
        """Each is a list of entries, with the room that each takes."""
        limit = self.args.ddp_bucket_size if may_close and self.args.overlap_grad_reduce else math.inf
        buckets = [[]]
        for entry in reversed(entries):
            if buckets[-1]:
                buckets[-1][-1][1] += -buckets[-1][-1][1] % 64
            is_alone = self.pp > 1 and entry.ours == "embedding.weight" and "head.weight" not in self.shapes
            buckets += [[]] if is_alone else []
            buckets[-1].append([entry, math.prod(self._shape(entry, self.tp))])
            buckets += [[]] if is_alone or sum(room for _, room in buckets[-1]) >= limit else []
        return list(filter(None, buckets))

    def _buffers(self, stage, chunks):
        buffers = [self._buckets(entries, stage == chunk == 0) for chunk, entries in enumerate(chunks)]
        return list(filter(None, buffers))

    def _padded(self, section, entry, rank, room):
        values = self._slice(section, entry, rank).flatten()
        return torch.nn.functional.pad(values, (0, room - len(values)), value=math.nan)

    # The two formats.

    def _legacy(self, path, common):
        for rank, stage, expert_rank in self.ranks:
            suffix = f"_{stage:03d}" * (self.pp > 1) + f"_{expert_rank:03d}" * (self.ep > 1)
            (folder := path / f"mp_rank_{rank:02d}{suffix}").mkdir()
            state, optimizers = dict(common), self._optimizers(stage, expert_rank)
            for chunk in range(self.vpp):
                model = {
                    e.name: self._slice("model", e, rank) for e in self._chunk(stage, chunk, expert_rank)
                }
                model["decoder.layers.0.self_attention.linear_proj._extra_state"] = torch.ones(3).byte()
                state["model" + str(chunk) * (self.vpp > 1)] = model
            if self.args.use_distributed_optimizer:
                flat = [self._gathered(self._buffers(stage, chunks), rank) for chunks in optimizers]
                flat[0] = None if expert_rank else flat[0]
                torch.save(flat if self.ep > 1 else flat[0], folder / "distrib_optim.pt")
                own = [{"optimizer": {"param_groups": [{"step": self.step}]}} for _ in optimizers]
            else:
                own = [self._numbered(list(itertools.chain(*chunks)), rank) for chunks in optimizers]
            torch.save(state | {"optimizer": own if self.ep > 1 else own[0]}, folder / "model_optim_rng.pt")

    def _gathered(self, buffers, rank):
        state = {"buckets_coalesced": True}
        for index, buckets in enumerate(buffers):
            rooms = list(itertools.chain(*buckets))
            vectors = {
                key: torch.cat([self._padded(key, e, rank, room) for e, room in rooms]) for key in FLAT
            }
            state[index] = {(self.dtype, torch.float32): vectors | {"numel_unpadded": len(vectors["param"])}}
        return state

    def _numbered(self, entries, rank):
        groups = {dims: [e for e in entries if len(self._shape(e, 1)) == dims] for dims in (1, 2)}
        groups, numbers = {dims: group for dims, group in groups.items() if group}, itertools.count()
        adam = {
            "state": {
                number: {key: self._slice(key, entry, rank) for key in MOMENTS}
                for number, entry in enumerate(itertools.chain(*groups.values()))
            },
            "param_groups": [
                {"wd_mult": dims - 1.0, "step": self.step, "params": [next(numbers) for _ in group]}
                for dims, group in groups.items()
            ],
        }
        masters = [[self._slice("param", entry, rank) for entry in group] for group in groups.values()]
        return {"optimizer": adam, "fp32_from_fp16_params": masters} if self.args.bf16 else adam

    def _torch_dist(self, path, common):
        plan, is_flat = _Planner(), self.args.use_distributed_optimizer
        named = (
            {}
            if is_flat
            else {key: key for key in MOMENTS} | ({"param": "fp32_param"} if self.args.bf16 else {})
        )
        for rank, stage, expert_rank in self.ranks:
            for entry in (e for chunk in range(self.vpp) for e in self._chunk(stage, chunk, expert_rank)):
                self._add_pieces(plan, "", "model", entry, rank)
                for section, name in named.items() if entry.is_trained else ():
                    self._add_pieces(plan, f"optimizer.state.{name}.", section, entry, rank)
            for chain, chunks in enumerate(self._optimizers(stage, expert_rank) if is_flat else ()):
                group = rank + self.tp * (expert_rank + self.ep * stage if chain else stage)
                prefix = f"chained_{chain}." * (self.ep > 1) + f"optimizer.distributed.dp_group_idx_{group}"
                self._add_buffers(plan, prefix, self._buffers(stage, chunks), rank)
        own = {"state": {"common_step": torch.tensor(float(self.step))}}
        own = {"param_state_sharding_type": "dp_reshardable"} if is_flat else own
        common["optimizer"] = {0: own, 1: own} if self.ep > 1 else own
        plan.add_object("decoder.layers.self_attention.linear_proj._extra_state", None)
        if self.release > 18:
            plan.add_object("common_state", common)
        else:
            torch.save(common, path / "common.pt")
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # That it runs in one process.
            files = dcp.FileSystemWriter(path, sync_files=False, thread_count=2)
            dcp.save({}, storage_writer=files, planner=plan, no_dist=True)
        (path / "metadata.json").write_text(json.dumps({"sharded_backend": "torch_dist"}))

    def _add_pieces(self, plan, prefix, section, entry, rank):
        halves, whole, shape = self._halves(entry), self._shape(entry, 1), self._shape(entry, self.tp)
        shape[0] //= halves
        for half in range(halves):
            corner = [(half * self.tp + rank) * size * (dim == entry.cut) for dim, size in enumerate(shape)]
            plan.add_chunk(
                prefix + (entry.key or entry.name),
                [length for _, length in entry.index] + whole,
                [place for place, _ in entry.index] + corner,
                [1] * len(entry.index) + shape,
                lambda half=half: self._slice(section, entry, rank).chunk(halves)[half],
                self.dtype if section == "model" and entry.is_trained else torch.float32,
            )

    def _add_buffers(self, plan, prefix, buffers, rank):
        dtypes = (self.dtype, torch.float32)
        lengths = [[sum(room for _, room in bucket) for bucket in buckets] for buckets in buffers]
        plan.add_object(f"{prefix}.optimizer", {"param_groups": [{"step": self.step}]})
        plan.add_object(f"{prefix}.per_bucket_numel_unpadded", [{dtypes: each} for each in lengths])
        for index, buckets in enumerate(buffers):
            for (number, bucket), key in itertools.product(enumerate(buckets), FLAT):
                name, start = f"{prefix}.gbuf_idx_{index}.dtype_{dtypes}.bucket_idx_{number}.{key}", 0
                for entry, room in bucket:
                    values = partial(self._padded, key, entry, rank, room)
                    for part in (slice(0, room // 3), slice(room // 3, room)):  # Replicas cut anywhere.
                        place = [lengths[index][number]], [start + part.start], [part.stop - part.start]
                        plan.add_chunk(name, *place, lambda values=values, part=part: values()[part])
                    start += room


class _Planner(dcp.DefaultSavePlanner):
    """Stands for all ranks. A chunk's values are made only when they are written."""

    def __init__(self):
        super().__init__(flatten_state_dict=False)
        self._items = {}

    def add_chunk(self, key, whole, corner, shape, make, dtype=torch.float32):
        chunk = ChunkStorageMetadata(torch.Size(corner), torch.Size(shape))
        data = TensorWriteData(chunk, TensorProperties(dtype), torch.Size(whole))
        item = WriteItem(MetadataIndex(key, corner), WriteItemType.SHARD, tensor_data=data)
        self._items[item.index] = item, lambda: make().reshape(shape).clone()

    def add_object(self, key, value):
        torch.save([value], content := io.BytesIO())
        item = WriteItem(MetadataIndex(f"{key}/shard_0_1"), WriteItemType.BYTE_IO)
        self._items[item.index] = item, lambda: content

    def create_local_plan(self):
        return SavePlan([item for item, _ in self._items.values()])

    def resolve_data(self, write_item):
        return self._items[write_item.index][1]()
