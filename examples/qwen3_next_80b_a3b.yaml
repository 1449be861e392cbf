# Qwen3-Next 80B-A3B on 128 H100s. --model.mtp_depth 1 adds its block for multi-token prediction.
#   megaloom train examples/qwen3_next_80b_a3b.yaml --dry-run --nproc 128
#   megaloom plan examples/qwen3_next_80b_a3b.yaml --gpus 128 --hardware h100
# To train, add --data.paths PREFIX. This recipe has been dry-run, but never run on GPUs.
run_dir: runs/qwen3_next_80b_a3b
model:
  provider: qwen3_next
  num_layers: 48
  hidden_size: 2048
  num_heads: 16
  num_kv_heads: 2
  head_size: 256
  expert_ffn_size: 512
  num_experts: 512
  top_k: 10
  vocab_size: 151936
data:
  seq_length: 4096
parallel:
  pp: 8
  ep: 8
train:
  steps: 100000
  global_batch_size: 1024
  micro_batch_size: 1
  recompute: selective
optimizer: {lr: 3.0e-4, min_lr: 3.0e-5, warmup_steps: 2000}
