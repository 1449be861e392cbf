# Gemma 3 27B on 64 H100s.
#   megaloom train examples/gemma3_27b.yaml --dry-run --nproc 64
#   megaloom plan examples/gemma3_27b.yaml --gpus 64 --hardware h100
# To train, add --data.paths PREFIX. This recipe has been dry-run, but never run on GPUs.
run_dir: runs/gemma3_27b
model:
  provider: gemma3
  num_layers: 62
  hidden_size: 5376
  num_heads: 32
  num_kv_heads: 16
  head_size: 128
  score_divisor: 168
  ffn_size: 21504
  vocab_size: 262208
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
optimizer: {lr: 2.0e-4, min_lr: 2.0e-5, warmup_steps: 2000}
