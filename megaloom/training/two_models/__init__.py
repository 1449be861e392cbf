"""Losses that compare the model with a frozen one."""
