"""Megatron's checkpoints, and the models that its flags describe. `checkpoint.py` puts the rest together."""
