"""The table from Megatron's flags onto our config. A flag that is not here is refused."""

from megaloom.training.megatron.model_flags import MODEL_TABLE, Flag

REQUIRED = "required"

_TOKENIZERS = (
    "GPT2BPETokenizer",
    "BertWordPieceLowerCase",
    "BertWordPieceCase",
    "SentencePieceTokenizer",
    "GPTSentencePieceTokenizer",
    "Llama2Tokenizer",
    "HuggingFaceTokenizer",
    "TikTokenizer",
    "NullTokenizer",
)
_DECAY_STYLES = ("constant", "linear", "cosine", "inverse-square-root", "WSD")
_WSD_STYLES = ("exponential", "linear", "cosine", "minus_sqrt")

# fmt: off
TABLE = {
    **MODEL_TABLE,
    "Data": [
        Flag("seq-length", int, None, "data.seq_length"),
        Flag("encoder-seq-length", int, None, "data.seq_length"),
        Flag("data-path", list, None, "data.paths", "prefixes, or pairs of a weight and a prefix"),
        Flag("data-args-path", str, None, "data.paths", "a file that holds such a list"),
        Flag("train-data-path", list, None, "data.paths", "whole files"),
        Flag("valid-data-path", list, None, "data.valid_paths", "without weights"),
        Flag("test-data-path", list, None, "data.test_paths", "without weights"),
        Flag("data-cache-path", str, None, "", "nothing is cached; it may lie in `--load`"),
        Flag("mock-data", bool, False, "data.paths", "`<mock>`, split 1,1,1"),
        Flag("split", str, "969,30,1", "data.split", "its numbers"),
        Flag("dataloader-type", ("single",), "single", "data.order", "`megatron` for GPT"),
        Flag("reset-position-ids", bool, False, "data.reset_position_ids"),
        Flag("reset-attention-mask", bool, False, "data.reset_attention_mask"),
        Flag("eod-mask-loss", bool, False, "data.eod_mask_loss"),
        Flag("tokenizer-type", _TOKENIZERS, None, "data.tokenizer", "says which of the next flags to read"),
        Flag("tokenizer-model", str, None, "data.tokenizer", "a name, a folder or a SentencePiece model"),
        Flag("vocab-file", str, None, "data.tokenizer", "for GPT-2's and BERT's"),
        Flag("merge-file", str, None, "data.tokenizer", "for GPT-2's; kept if it lies beside `--vocab-file`"),
        Flag("vocab-size", int, None, "model.vocab_size", "for `NullTokenizer` and `TikTokenizer`"),
        Flag("null-tokenizer-eod-id", int, None, "data.eod_token", "by default the last id"),
        Flag("null-tokenizer-pad-id", ("-1",), "-1", "data.eod_token", "no padding token"),
        Flag("vocab-extra-ids", int, 0, "model.sentinels", "for T5"),
        Flag("make-vocab-size-divisible-by", int, 128, "model.vocab_size", "a fresh run leaves the padding out"),
        Flag("padded-vocab-size", int, None, "model.vocab_size", "likewise"),
    ],
    "Parallelism": [
        Flag("tensor-model-parallel-size", int, 1, "parallel.tp"),
        Flag("pipeline-model-parallel-size", int, 1, "parallel.pp"),
        Flag("num-layers-per-virtual-pipeline-stage", int, None, "parallel.vpp", "layers / (pp × this)"),
        Flag("num-virtual-stages-per-pipeline-rank", int, None, "parallel.vpp"),
        Flag("context-parallel-size", int, 1, "parallel.cp"),
        Flag("cp-comm-type", list, None, "parallel.context_parallel", "`all_to_all` for `a2a`, dropout or a window"),
        Flag("expert-model-parallel-size", int, 1, "parallel.ep"),
        Flag("expert-tensor-parallel-size", int, None, "parallel.expert_tp", "with experts"),
        Flag("sequence-parallel", bool, False, "parallel.sequence_parallel", "where tp is above 1"),
        Flag("use-distributed-optimizer", bool, False, "parallel.data_parallel", "`zero1`, and without it `ddp`"),
        Flag("use-torch-fsdp2", bool, False, "parallel.data_parallel", "`zero3`"),
        Flag("use-megatron-fsdp", bool, False, "parallel.data_parallel", "`zero3`"),
        Flag("grad-reduce-in-bf16", bool, False, "parallel.reduce_in_bf16"),
        Flag("ddp-bucket-size", int, None, "parallel.bucket_size"),
        Flag("use-tp-pp-dp-mapping", bool, False, "parallel.order", "`tp-cp-ep-pp-dp`"),
        Flag("distributed-timeout-minutes", float, 10.0, "parallel.timeout_minutes"),
    ],
    "Batches and schedule": [
        Flag("micro-batch-size", int, REQUIRED, "train.micro_batch_size"),
        Flag("global-batch-size", int, None, "train.global_batch_size", "by default one microbatch a rank"),
        Flag("rampup-batch-size", list, None, "train.batch_ramp", "start, increment, samples"),
        Flag("step-batch-size-schedule", str, None, "train.batch_ramp", "`TOKENS:SIZE ...`"),
        Flag("train-iters", int, None, "train.steps"),
        Flag("train-samples", int, None, "train.samples"),
        Flag("lr", float, REQUIRED, "optimizer.lr"),
        Flag("min-lr", float, 0.0, "optimizer.min_lr", "unless the rate is constant"),
        Flag("lr-decay-style", _DECAY_STYLES, "linear", "optimizer.schedule", "renamed"),
        Flag("lr-decay-iters", int, None, "optimizer.decay_steps", "by default the whole run"),
        Flag("lr-decay-samples", int, None, "optimizer.decay_samples", "likewise"),
        Flag("lr-warmup-iters", int, 0, "optimizer.warmup_steps", "with `--train-iters`"),
        Flag("lr-warmup-samples", int, 0, "optimizer.warmup_samples", "with `--train-samples`"),
        Flag("lr-warmup-fraction", float, None, "optimizer.warmup_steps", "of the decay's length"),
        Flag("lr-wsd-decay-iters", int, None, "optimizer.wsd_decay_steps", "under `WSD`"),
        Flag("lr-wsd-decay-samples", int, None, "optimizer.wsd_decay_samples", "likewise"),
        Flag("lr-wsd-decay-style", _WSD_STYLES, "exponential", "optimizer.wsd_decay_style", "under `WSD`"),
        Flag("decoupled-lr", float, None, "optimizer.overrides", "for the embedding and the head"),
        Flag("decoupled-min-lr", float, None, "optimizer.overrides", "default: `--min-lr`"),
    ],
    "Optimizer and precision": [
        Flag("optimizer", ("adam", "sgd", "muon", "dist_muon"), "adam", "optimizer.name", "`adam` is `adamw`"),
        Flag("adam-beta1", float, 0.9, "optimizer.betas", "the first"),
        Flag("adam-beta2", float, 0.999, "optimizer.betas", "the second"),
        Flag("adam-eps", float, 1e-8, "optimizer.eps", "under `adam`"),
        Flag("sgd-momentum", float, 0.9, "optimizer.momentum", "under `sgd`"),
        Flag("muon-momentum", float, 0.9, "optimizer.muon", "`momentum`"),
        Flag("muon-nesterov", bool, False, "optimizer.muon", "`nesterov`"),
        Flag("muon-use-nesterov", bool, False, "optimizer.muon", "likewise"),
        Flag("muon-num-ns-steps", int, 5, "optimizer.muon", "`iterations`"),
        Flag("muon-coefficient-type", ("quintic", "simple"), "quintic", "optimizer.muon", "`coefficients`"),
        Flag("muon-scale-mode", ("spectral", "shape_scaling"), "spectral", "optimizer.muon", "`scale` and `gain`"),
        Flag("muon-extra-scale-factor", float, 1.0, "optimizer.muon", "`gain`"),
        Flag("muon-tp-mode", ("duplicated", "distributed"), "duplicated", "optimizer.muon", "always whole matrices"),
        Flag("apply-wd-to-qk-layernorm", bool, False, "optimizer.overrides", "for those norms"),
        Flag("weight-decay", float, 0.01, "optimizer.weight_decay"),
        Flag("weight-decay-incr-style", ("constant",), "constant", "optimizer.weight_decay", "no schedule"),
        Flag("clip-grad", float, 1.0, "optimizer.clip_grad"),
        Flag("calculate-per-token-loss", bool, False, "train.loss_mean", "always so, but in a run taken over"),
        Flag("bf16", bool, False, "train.precision", "`bf16`; with no such flag it is `fp32`"),
        Flag("fp16", bool, False, "train.precision", "`fp16`"),
        Flag("fp8-format", ("hybrid", "e4m3"), None, "train.precision", "`fp8`"),
        Flag("initial-loss-scale", float, 2.0**32, "train.initial_loss_scale", "under `--fp16`"),
        Flag("loss-scale-window", int, 1000, "train.loss_scale_window", "under `--fp16`"),
        Flag("hysteresis", int, 2, "train.precision", "ours is 1"),
        Flag("recompute-granularity", ("selective", "full"), None, "train.recompute"),
        Flag("recompute-activations", bool, False, "train.recompute", "`selective`"),
        Flag("spec", ("local",), None, "train.kernels", "always torch's"),
        Flag("deterministic-mode", bool, False, "train.deterministic"),
        Flag("seed", int, 1234, "seed"),
    ],
    "Checkpoints": [
        Flag("save", str, None, "run_dir", "without it, `checkpoint.save` is false"),
        Flag("save-interval", int, None, "checkpoint.interval", "with `--save`"),
        Flag("save-retain-interval", int, None, "checkpoint.keep_every", "and `keep` is 1; without it all are kept"),
        Flag("load", str, None, "checkpoint.resume", "true if it is `--save`; any other goes to `resume_from`"),
        Flag("ckpt-step", int, None, "checkpoint.resume_from", "that step of `--load`"),
        Flag("finetune", bool, False, "model.init_from", "takes `--load` for its weights alone"),
        Flag("pretrained-checkpoint", str, None, "model.init_from", "while `--load` has no checkpoint"),
        Flag("no-load-optim", bool, False, "checkpoint.load_optimizer", "false"),
        Flag("use-checkpoint-args", bool, False, "model", "the checkpoint's shape, over the flags"),
        Flag("use-checkpoint-opt-param-scheduler", bool, False, "optimizer", "in a run taken over, its schedule"),
        Flag("override-opt-param-scheduler", bool, False, "optimizer", "lets the flags change Megatron's schedule"),
        Flag("exit-on-missing-checkpoint", bool, False, "checkpoint.resume", "refuses to start from random weights"),
        Flag("exit-interval", int, None, "train.stop_at_step", "the next multiple"),
        Flag("exit-duration-in-mins", float, None, "train.time_limit_minutes"),
    ],
    "Evaluation and logging": [
        Flag("eval-interval", int, 1000, "train.eval_interval", "if there is validation data"),
        Flag("eval-iters", int, 100, "train.eval_batches", "0 turns evaluation off"),
        Flag("eval-global-batch-size", int, None, "train.eval_batch_size", "if there is validation data"),
        Flag("log-interval", int, 100, "train.log_interval"),
        Flag("log-throughput", bool, False, "", "adds TFLOP/s to the log line"),
        Flag("tensorboard-dir", str, None, "", "events under Megatron's tags"),
        Flag("wandb-project", str, None, "train.wandb", "`project`"),
        Flag("wandb-exp-name", str, None, "train.wandb", "`name`"),
        Flag("wandb-entity", str, None, "train.wandb", "`entity`"),
        Flag("wandb-save-dir", str, None, "", "its files go to the run's folder; this one may lie in `--load`"),
        Flag("profile", bool, False, "train.profile", "with torch's profiler"),
        Flag("profile-step-start", int, 10, "train.profile", "the last step before the trace"),
        Flag("profile-step-end", int, 12, "train.profile", "the last step in it"),
        Flag("profile-ranks", list, None, "train.profile", "`ranks`"),
        Flag("manual-gc", bool, False, "train.gc_interval", "by default `--eval-interval`"),
        Flag("manual-gc-interval", int, 0, "train.gc_interval", "with `--manual-gc`"),
        Flag("check-weight-hash-across-dp-replicas-interval", int, None, "train.checksum_interval"),
    ],
}
# fmt: on

FLAGS = {flag.name: flag for flags in TABLE.values() for flag in flags}

# These select a kernel, tune or log, or ask for what we always do. Patterns are globs.
WITHOUT_EFFECT = {
    "Kernels": """
        transformer-impl attention-backend use-flash-attn use-mcore-models *-fusion cross-entropy-fusion-impl
        attention-softmax-in-fp32 apply-query-key-layer-scaling accumulate-allreduce-grads-in-fp32
        no-persist-layer-norm moe-grouped-gemm moe-use-legacy-grouped-gemm moe-router-dtype fp8-recipe
        fp8-amax-compute-algo fp8-amax-history-len fp8-margin fp8-param-gather *cuda-graph* te-rng-tracker
        use-cpu-initialization use-transformer-engine-op-fuser muon-fp32-matmul-prec muon-use-syrk""",
    "Communication": """
        distributed-backend local-rank overlap-* no-overlap-p2p-communication tp-comm-* ddp-*
        moe-token-dispatcher-type moe-enable-deepep moe-shared-expert-overlap data-parallel-sharding-strategy
        num-distributed-optimizer-instances no-async-tensor-model-parallel-allreduce
        no-scatter-gather-tensors-in-pipeline decoder-first-pipeline-num-layers
        decoder-last-pipeline-num-layers account-for-*-in-pipeline-split nccl-communicator-config-path
        disable-gloo-process-groups pipeline-model-parallel-layout microbatch-group-size-per-virtual-pipeline-stage
        defer-embedding-wgrad-compute wgrad-deferral-limit delay-wgrad-compute hierarchical-context-parallel-sizes
        outer-dp-sharding-strategy megatron-fsdp-*-dtype no-use-layer-wise-param-layout""",
    "Memory": """
        recompute-method recompute-num-layers recompute-modules distribute-saved-activations
        moe-layer-recompute empty-unused-memory-level inference-* fine-grained-activation-offloading
        offload-modules eval-micro-batch-size""",
    "Data loading": """
        num-workers data-impl no-mmap-bin-files no-create-attention-mask-in-dataloader
        num-dataset-builder-threads tiktoken-*""",
    "Checkpoint files": """
        ckpt-format auto-detect-ckpt-format use-dist-ckpt dist-ckpt-* ckpt-fully-parallel-*
        no-ckpt-fully-parallel-save ckpt-assume-constant-structure async-save use-persistent-ckpt-worker
        no-load-rng no-save-rng no-save-optim exit-signal-handler verify-integrity async-strategy async-ckpt-*
        no-use-tokenizer-model-from-checkpoint-args""",
    "Logging": """
        log-* no-log-* logging-level timing-log-* tensorboard-log-interval tensorboard-queue-size
        moe-per-layer-logging no-barrier-with-level-1-timing no-check-for-nan-in-loss-and-grad rerun-mode
        no-one-logger use-pytorch-profiler no-manual-gc-eval test-mode""",
}
