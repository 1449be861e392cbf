"""Benchmarks from lm-evaluation-harness (Gao et al. 2023), which runs in a process beside the first rank.

So it downloads once for the whole job, and its seeds, logs, forks and crashes never reach a rank.
"""
