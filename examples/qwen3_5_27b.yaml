# Qwen3.5 27B on 64 H100s. --model.mtp_depth 1 adds its block for multi-token prediction.
#   megaloom train examples/qwen3_5_27b.yaml --dry-run --nproc 64
#   megaloom plan examples/qwen3_5_27b.yaml --gpus 64 --hardware h100
# To train, add --data.paths PREFIX. This recipe has been dry-run, but never run on GPUs.
run_dir: runs/qwen3_5_27b
model:
  provider: qwen3_5
  num_layers: 64
  hidden_size: 5120
  num_heads: 24
  num_kv_heads: 4
  head_size: 256
  recurrent_heads: 48
  ffn_size: 17408
  vocab_size: 248320
data:
  seq_length: 4096
parallel:
  tp: 4
  sequence_parallel: true
  pp: 2
train:
  steps: 100000
  global_batch_size: 512
  micro_batch_size: 1
  recompute: selective
optimizer: {lr: 2.0e-4, min_lr: 2.0e-5, warmup_steps: 2000}
