"""Fills in what a config leaves to be derived, and refuses a run that can't work, before any rank starts."""

import shutil
from collections.abc import Sequence

import torch

from megaloom.core import settings
from megaloom.core.data_parallel.choose import check_options
from megaloom.core.device.hardware import gpu_count, has_bf16
from megaloom.core.errors import UserError
from megaloom.core.kernels import backend
from megaloom.core.stores.patience import Unreachable
from megaloom.data.tokenizers import sentencepiece_files
from megaloom.data.tokenizers.load import load_tokenizer
from megaloom.models.provider import ModelProvider
from megaloom.training.config.schema import Config, with_provider
from megaloom.training.run.tokenizer import or_with_own_tokenizer, with_own_tokenizer
from megaloom.training.saved_models import open_source

DTYPES = {
    "bf16": torch.bfloat16,
    "fp16": torch.float16,
    "fp8": torch.bfloat16,
    "fp32": torch.float32,
    "fp64": torch.float64,
}


def with_model_sizes(config: Config) -> Config:
    """Fill in `model.vocab_size` and `model.max_positions`, and what `model.init_from` supplies."""
    if config.model.init_from is not None:
        config = _with_initial_model(config)
    model, data = config.model, config.data
    needed, vocab_size = None, model.vocab_size
    if data.tokenizer is not None:
        tokenizer = or_with_own_tokenizer(lambda config: load_tokenizer(str(config.data.tokenizer)), config)
        if tokenizer._settings.piece_class == sentencepiece_files.T5 and config.checkpoint.resume:
            # A run may have begun when the sentinels of that class were not counted.
            tokenizer = load_tokenizer(str(with_own_tokenizer(config).data.tokenizer))
        needed = tokenizer.vocab_size
        lacking = [name for name in model.special_tokens() if tokenizer.token_id(name) is None]
        vocab_size = vocab_size or needed + len(lacking)
    if vocab_size is None:
        raise UserError("model.vocab_size is not set. Set it, or set data.tokenizer to take its size.")
    if needed is not None and vocab_size + model.tokens_without_rows < needed:
        way_out = "Raise it, or leave it out."
        if source := model.init_from:
            way_out = f"Use a tokenizer that fits {source}, or set model.vocab_size={needed} to add the rows."
        raise UserError(
            f"model.vocab_size={vocab_size} is below the {needed} tokens of data.tokenizer={data.tokenizer}. "
            + way_out
        )
    max_positions = model.max_positions or data.seq_length
    if model.positions == "learned" and data.seq_length > max_positions:
        raise UserError(
            f"data.seq_length={data.seq_length} is beyond model.max_positions={max_positions}, the number of "
            "learned positions."
        )
    return config.updated(
        model={"vocab_size": vocab_size, "max_positions": max_positions} | model._settled_by(data)
    )


def _with_initial_model(config: Config) -> Config:
    config = with_provider(config, config.model)  # A provider that was made in Python has not yet been read.
    if config.data.tokenizer is not None:
        return config
    try:
        saved = open_source(config.model)
    except Unreachable:
        raise
    except UserError:
        return config  # A resolved config resumes without it, and a fresh start reports what is wrong.
    return config.updated(data={"tokenizer": saved.tokenizer()})


def with_device_choices(config: Config, device: torch.device) -> Config:
    """Replace each `auto` in the train section."""
    train = config.train
    precision = ("bf16" if has_bf16(device) else "fp32") if train.precision == "auto" else train.precision
    compiles = device.type == "cuda" if train.compile == "auto" else train.compile
    return config.updated(train={"device": device.type, "precision": precision, "compile": compiles})


def keeps_fp8_weights(config: Config) -> bool:
    """Whether a step casts each weight only once. ZeRO-3 has no room for whole copies, unless it keeps them anyway."""
    parallel = config.parallel
    return config.train.precision == "fp8" and (parallel.data_parallel != "zero3" or parallel.keep_gathered)


def check_run(config: Config, world_size: int, others: Sequence[ModelProvider] = ()) -> None:
    """The `others` run under the same layout, so its keys for experts may be meant for them."""
    settings.current()
    parallel, train, model = config.parallel, config.train, config.model
    model.check_tensor_parallel(parallel.tp)
    if train.rollback is not None and not config.checkpoint.save:
        raise UserError(
            "train.rollback needs checkpoints to go back to, but checkpoint.save=false. Remove one of them."
        )
    is_for_others = not model.sparse_passes and any(other.sparse_passes for other in others)
    model.check_run(parallel.model_copy(update={"ep": 1}) if is_for_others else parallel, config.data)
    if not is_for_others:
        _check_experts(config)
    _check_context(config)
    dp = parallel.layout(world_size).dp

    check_options(parallel.data_parallel_options(), dp * parallel.cp, "parallel.")
    train.check_batches(dp)
    splits_tokens = parallel.sequence_parallel or model.sparse_passes
    if splits_tokens and config.data.seq_length // parallel.cp % parallel.tp:
        user = "parallel.sequence_parallel" if parallel.sequence_parallel else "A model with experts"
        share = f" / parallel.cp={parallel.cp}" if parallel.cp > 1 else ""
        raise UserError(
            f"{user} splits tokens over the tensor-parallel ranks, so parallel.tp={parallel.tp} must divide "
            f"data.seq_length={config.data.seq_length}{share}. Change one of them."
        )
    if parallel.layers_per_stage is not None and sum(parallel.layers_per_stage) != model.num_layers:
        raise UserError(
            f"parallel.layers_per_stage={parallel.layers_per_stage} adds up to "
            f"{sum(parallel.layers_per_stage)}, not to model.num_layers={model.num_layers}."
        )
    if train.device == "cuda" and not gpu_count():
        raise UserError("train.device=cuda, but torch sees no GPU here. Use auto or cpu.")
    on_cpu = train.device == "cpu" or not gpu_count()
    backend.check(train.kernels, train.precision, on_cpu)
    if train.compile is True and on_cpu and not any(map(shutil.which, _compilers())):
        raise UserError("train.compile=true needs a C++ compiler on a CPU. Install g++, or set it to false.")


def _check_experts(config: Config) -> None:
    parallel, model = config.parallel, config.model
    if not model.sparse_passes:
        if parallel.overlap_ep:
            raise UserError("parallel.overlap_ep needs a model with experts. Remove it.")
        if parallel.ep > 1 or parallel.expert_tp not in (None, parallel.tp):
            raise UserError(
                "parallel.ep and parallel.expert_tp need a model with experts. Set model.num_experts."
            )
        return
    splits = parallel.expert_tp or parallel.tp
    for experts in model.sparse_passes:
        if experts.count % parallel.ep:
            raise UserError(f"parallel.ep={parallel.ep} does not divide model.num_experts={experts.count}.")
        if experts.size % splits:
            raise UserError(
                f"parallel.expert_tp={splits} does not divide model.expert_ffn_size={experts.size}."
            )
    if min(splits, parallel.ep) > 1 and parallel.order.find("ep") < parallel.order.find("tp"):
        raise UserError(
            f"parallel.order={parallel.order} must have tp before ep where experts are split both ways."
        )


def _check_context(config: Config) -> None:
    parallel, model = config.parallel, config.model
    if parallel.cp == 1:
        return
    if config.data.seq_length % (2 * parallel.cp):
        raise UserError(
            f"parallel.cp={parallel.cp} gives each rank two chunks of a sequence, so {2 * parallel.cp} must "
            f"divide data.seq_length={config.data.seq_length}."
        )
    for recurrence in (layer.recurrence for layer in model.layer_configs if layer.recurrence):
        if recurrence.num_heads % (parallel.tp * parallel.cp):
            raise UserError(
                f"Recurrent layers split their heads, so parallel.tp × parallel.cp = {parallel.tp * parallel.cp} must "
                f"divide model.recurrent_heads={recurrence.num_heads}."
            )
    for attention in (layer.attention for layer in model.layer_configs if layer.attends):
        if parallel.context_parallel == "ring" and attention.dropout:
            raise UserError(
                "parallel.context_parallel=ring has no attention dropout. Set model.attention_dropout=0, or use "
                "all_to_all."
            )
        if parallel.context_parallel == "all_to_all" and attention.num_heads % (parallel.tp * parallel.cp):
            raise UserError(
                f"parallel.context_parallel=all_to_all needs parallel.tp × parallel.cp = {parallel.tp * parallel.cp} "
                f"to divide model.num_heads={attention.num_heads}. Use ring."
            )


def _compilers() -> list[str]:
    from megaloom.core.torch_private import inductor_config as inductor

    return [compiler for compiler in inductor.cpp.cxx if compiler]
