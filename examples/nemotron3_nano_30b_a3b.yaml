# Nemotron 3 Nano 30B-A3B on 32 H100s.
#   megaloom train examples/nemotron3_nano_30b_a3b.yaml --dry-run --nproc 32
#   megaloom plan examples/nemotron3_nano_30b_a3b.yaml --gpus 32 --hardware h100
# To train, add --data.paths PREFIX. This recipe has been dry-run, but never run on GPUs.
run_dir: runs/nemotron3_nano_30b_a3b
model:
  provider: nemotron_h
  layer_pattern: MEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEMEM*EMEMEMEME
  hidden_size: 2688
  num_heads: 32
  num_kv_heads: 2
  head_size: 128
  recurrent_heads: 64
  expert_ffn_size: 1856
  shared_ffn_size: 3712
  num_experts: 128
  top_k: 6
  routed_scale: 2.5
  vocab_size: 131072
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
