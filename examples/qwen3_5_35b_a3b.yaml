# Qwen3.5 35B-A3B on 32 H100s. --model.mtp_depth 1 adds its block for multi-token prediction.
#   megaloom train examples/qwen3_5_35b_a3b.yaml --dry-run --nproc 32
#   megaloom plan examples/qwen3_5_35b_a3b.yaml --gpus 32 --hardware h100
# To train, add --data.paths PREFIX. This recipe has been dry-run, but never run on GPUs.
run_dir: runs/qwen3_5_35b_a3b
model:
  provider: qwen3_5_moe
  num_layers: 40
  hidden_size: 2048
  num_heads: 16
  num_kv_heads: 2
  head_size: 256
  expert_ffn_size: 512
  num_experts: 256
  top_k: 8
  vocab_size: 248320
data:
  seq_length: 4096
parallel:
  pp: 4
  ep: 8
train:
  steps: 100000
  global_batch_size: 256
  micro_batch_size: 1
  recompute: selective
optimizer: {lr: 3.0e-4, min_lr: 3.0e-5, warmup_steps: 2000}
