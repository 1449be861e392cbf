"""What a run computes differently from Megatron under the same flags."""

from argparse import Namespace
from collections.abc import Iterator

from megaloom.data.tokenizers import files as tokenizer_files
from megaloom.tools.megatron.checkpoints import Origin
from megaloom.tools.megatron.schedule import decay_length
from megaloom.training.config.schema import Config
from megaloom.training.megatron.model import Script


def differences(script: Script, args: Namespace, config: Config, origin: Origin) -> list[str]:
    """`config` has its vocabulary size. Flags that had no effect on a run taken over are no longer in `args`."""
    is_begun = origin.goes_on is not None
    return [
        *_in_model(script, args, config, origin),
        *(_in_experts(args, config) if config.model.num_experts else ()),
        *(_in_masks(args, config, is_begun) if script == "gpt" else ()),
        *_in_data(script, args, config, is_begun),
        *_in_rates(args, config, origin),
        *_in_precision(args, config),
    ]


def _in_model(script: Script, args: Namespace, config: Config, origin: Origin) -> Iterator[str]:
    model = config.model
    if origin.name is None:
        yield "Initial weights and dropout masks are other random draws."
    elif model.hidden_dropout or model.attention_dropout:
        yield "Dropout masks are other random draws."
    size, multiple = model.vocab_size or 0, max(args.make_vocab_size_divisible_by, 1) * config.parallel.tp
    if not args.release and (padded := args.padded_vocab_size or -(-size // multiple) * multiple) != size:
        yield f"The softmax covers the {size} tokens of the vocabulary. Megatron's also covers padding, up to {padded}."
    if args.tokenizer_type == "NullTokenizer" and not args.release:
        yield "NullTokenizer's end token is the last of --vocab-size. Megatron up to 0.17 adds it on top."
    if args.openai_gelu and script == "gpt" and (args.no_bias_gelu_fusion or args.disable_bias_linear):
        yield "--openai-gelu gives the tanh form. Megatron passes the flag over, and its unfused GELU is exact."
    if args.use_rope_scaling and args.rope_scaling_factor != 8:
        yield f"--rope-scaling-factor {args.rope_scaling_factor:g} takes effect. Megatron's factor is always 8."
    if script == "bert" and model.activation != "gelu":
        yield f"The head's dense layer uses {model.activation} as the blocks do. Megatron's uses gelu."
    if script == "t5":
        yield "The initial scale of the output projections counts both stacks' layers. Megatron's counts the encoder's."
    if model.mtp_depth and not model.mtp_reads_normed:
        yield "--mtp-num-layers: its blocks read the states before the final norm. Megatron's read those after it."
    if model.mtp_depth > 1 or (model.mtp_depth and config.data.reset_attention_mask):
        yield "--mtp-num-layers: its loss is one mean, within documents. Megatron's is one for each depth, across them."


def _in_experts(args: Namespace, config: Config) -> Iterator[str]:
    model, parallel = config.model, config.parallel
    if model.capacity_factor and model.drop_policy == "sequence":
        yield "--moe-token-drop-policy is passed over, as when the run began: a full expert drops its latest tokens."
    elif model.capacity_factor and model.drop_policy == "position":
        yield "--moe-token-drop-policy position keeps the earliest positions. Megatron leaves ties to its top-k kernel."
    if model.router_counts != "megatron":
        steering = ["--moe-router-enable-expert-bias"] * bool(model.router_bias_rate)
        steering += ["--moe-router-group-topk"] * bool(args.moe_router_group_topk)
        if steering and model.balance_loss_weight:
            yield f"{steering[0]}: the balance loss counts the experts chosen. Megatron's counts a plain top-k."
        if model.router_bias_rate and model.capacity_factor:
            yield "--moe-router-enable-expert-bias: the loads include dropped tokens. Megatron's leave them out."
    is_split = parallel.tp > 1 and (config.train.micro_batch > 1 or not parallel.sequence_parallel)
    if (model.capacity_factor or model.sinkhorn) and is_split:
        yield "Each tensor-parallel rank routes other tokens than Megatron's, which a capacity and Sinkhorn notice."
    has_losses = model.balance_loss_weight or model.z_loss_weight
    if has_losses and args.calculate_per_token_loss and args.eod_mask_loss:
        yield "The router's losses are means over all tokens. Megatron divides their sum by those that count."


def _in_masks(args: Namespace, config: Config, is_begun: bool) -> Iterator[str]:
    parallel = config.parallel
    if args.reset_attention_mask and not is_begun:
        yield (
            "--reset-attention-mask always holds. Megatron loses it under Transformer Engine, the fused softmax, "
            "--window-size and --no-create-attention-mask-in-dataloader."
        )
    if args.reset_attention_mask and parallel.pp * parallel.vpp > 2:
        yield "--reset-attention-mask holds in every stage. Megatron's middle stages get no mask."
    if args.window_size and not args.release and (args.bf16 or args.fp16):
        yield "--window-size always holds. Megatron's local attention loses it under the fused softmax."
    if args.reset_position_ids and config.model.positions == "rope":
        yield "--reset-position-ids restarts rotary positions too. Megatron's count on along the sample."


def _in_data(script: Script, args: Namespace, config: Config, is_begun: bool) -> Iterator[str]:
    data, train = config.data, config.train
    if script != "gpt":
        yield "The samples, their order and their masks are drawn by megaloom's own rules."
    elif train.batch_ramp and args.train_iters and not is_begun:
        yield "With a batch ramp and --train-iters, another number of samples is asked for, and so another order."
    if args.rampup_batch_size and not is_begun:
        yield "--rampup-batch-size ramps. Megatron passes the flag over from 0.18 on."
    if (
        (data.eod_mask_loss or script != "gpt")
        and not args.calculate_per_token_loss
        and train.loss_mean == "tokens"
    ):
        yield "The loss is a mean over all counted tokens of a step, as with --calculate-per-token-loss."
    if args.tokenizer_type == "HuggingFaceTokenizer" and script == "gpt":
        settings = tokenizer_files.locate(args.tokenizer_model)[1].config
        if settings.get("pad_token") not in (None, settings.get("eos_token")):
            yield "Padding tokens in the corpus count in the loss. Megatron leaves them out."
    if args.mock_data and args.release and data.tokenizer is None:
        yield "Mock documents count on through the vocabulary's padding, if it has any. Megatron's start again before."
    if train.eval_interval:
        yield "Every validation reads the same samples. Megatron's reads on from the last one."


def _in_rates(args: Namespace, config: Config, origin: Origin) -> Iterator[str]:
    optimizer = config.optimizer
    if optimizer.name == "muon" and args.attention_output_gate:
        yield "Muon takes the queries and their gates as one matrix. Megatron takes them as two."
    if optimizer.name == "muon" and args.release and config.parallel.tp > 1:
        yield "Muon takes whole matrices. Under --muon-tp-mode blockwise, Megatron takes each rank's slice."
    if origin.goes_on is not None:
        if args.no_load_optim and not origin.is_megatron:
            yield "The schedule goes on. Under --no-load-optim, Megatron's starts again with every job."
        return
    if args.step_batch_size_schedule and args.train_iters:
        yield (
            "--step-batch-size-schedule: the learning rate's schedule takes an iteration for the last batch size. "
            "Megatron's takes it for one microbatch on each replica."
        )
    if optimizer.schedule == "inverse_sqrt":
        if not optimizer.warmup_from_zero:
            yield "Without a warm-up, the inverse square root counts steps. Megatron's counts the samples before."
        if decay_length(args) < (args.train_iters or args.train_samples):
            yield "The inverse square root goes on to the end. Megatron's drops to --min-lr after the decay's length."
    if origin.resumes and args.no_load_optim:
        yield "The schedule goes on from the loaded step. Under --no-load-optim, Megatron's starts again."
    elif origin.resumes and args.use_checkpoint_opt_param_scheduler:
        yield "The schedule comes from the flags, not from the checkpoint."


def _in_precision(args: Namespace, config: Config) -> Iterator[str]:
    precision = config.train.precision
    if precision == "fp16":
        yield "A skipped step advances the schedule. Megatron's stands still."
        if args.hysteresis > 1:
            yield f"The loss scale halves at each overflow. Megatron's waits for {args.hysteresis} of them."
    if precision == "fp8":
        yield "FP8 scales each tensor by its present maximum, with e4m3 values and e5m2 gradients."
    if config.model.num_experts and precision != "fp32":
        yield "The router works in fp32, as with --moe-router-dtype fp32."
