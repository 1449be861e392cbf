# DeepSeek-V3 on 2,048 H100s. --model.mtp_depth 1 adds its block for multi-token prediction.
#   megaloom train examples/deepseek_v3_671b.yaml --dry-run --nproc 2048
#   megaloom plan examples/deepseek_v3_671b.yaml --gpus 2048 --hardware h100
# To train, add --data.paths PREFIX. This recipe has been dry-run, but never run on GPUs.
run_dir: runs/deepseek_v3_671b
model:
  provider: deepseek_v3
  num_layers: 61
  hidden_size: 7168
  num_heads: 128
  ffn_size: 18432
  dense_layers: [0, 1, 2]
  expert_ffn_size: 2048
  num_experts: 256
  top_k: 8
  expert_groups: 8
  top_groups: 4
  vocab_size: 129280
  init_std: 0.006
data:
  seq_length: 4096
parallel:
  pp: 16
  ep: 64
train:
  steps: 235000
  global_batch_size: 15360
  micro_batch_size: 1
  recompute: full
optimizer: {lr: 2.2e-4, min_lr: 2.2e-5, warmup_steps: 2000}
