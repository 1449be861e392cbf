# gpt-oss-20b on 32 H100s.
#   megaloom train examples/gpt_oss_20b.yaml --dry-run --nproc 32
#   megaloom plan examples/gpt_oss_20b.yaml --gpus 32 --hardware h100
# To train, add --data.paths PREFIX. This recipe has been dry-run, but never run on GPUs.
run_dir: runs/gpt_oss_20b
model:
  provider: gpt_oss
  num_layers: 24
  hidden_size: 2880
  num_heads: 64
  num_kv_heads: 8
  head_size: 64
  ffn_size: 2880
  num_experts: 32
  top_k: 4
  vocab_size: 201088
data:
  seq_length: 4096
parallel:
  pp: 2
  ep: 8
train:
  steps: 100000
  global_batch_size: 256
  micro_batch_size: 1
optimizer: {lr: 3.0e-4, min_lr: 3.0e-5, warmup_steps: 2000}
