# GLM-4.5-Air on 128 H100s. --model.mtp_depth 1 adds its block for multi-token prediction.
#   megaloom train examples/glm4_5_air.yaml --dry-run --nproc 128
#   megaloom plan examples/glm4_5_air.yaml --gpus 128 --hardware h100
# To train, add --data.paths PREFIX. This recipe has been dry-run, but never run on GPUs.
run_dir: runs/glm4_5_air
model:
  provider: glm4_moe
  num_layers: 46
  hidden_size: 4096
  num_heads: 96
  num_kv_heads: 8
  head_size: 128
  ffn_size: 10944
  expert_ffn_size: 1408
  num_experts: 128
  top_k: 8
  rope_theta: 1000000
  vocab_size: 151552
data:
  seq_length: 4096
parallel:
  pp: 8
  ep: 8
train:
  steps: 100000
  global_batch_size: 1024
  micro_batch_size: 1
  recompute: 2
optimizer: {lr: 2.5e-4, min_lr: 2.5e-5, warmup_steps: 2000}
