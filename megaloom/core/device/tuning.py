"""Sets a process up for training."""

import ctypes
import os
import platform
from functools import cache

import torch

from megaloom.core.device.spinning import spin_only_when_quiet

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4


def tune_process(device: torch.device, deterministic: bool = False) -> None:
    if deterministic:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.use_deterministic_algorithms(True)
    is_chosen = os.environ.keys() & {"OMP_WAIT_POLICY", "GOMP_SPINCOUNT"}
    if _is_cpu_with_glibc(device) and torch.get_num_threads() > 1 and not is_chosen:
        spin_only_when_quiet()


@cache
def keep_freed_memory(device: torch.device) -> None:
    """glibc hands large blocks back to the kernel, so each fresh tensor would pay for its page faults.

    Call it once the model is built and loaded, or the temporaries of that would be kept too.
    """
    if _is_cpu_with_glibc(device):
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)


def limit_cached_kernels() -> None:
    """oneDNN keeps a CPU kernel for each of the last 1,024 shapes. With experts' ever new ones, that is gigabytes."""
    for name in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        os.environ.setdefault(name, "128")  # Enough for the linear layers and attention over 4,096 tokens.


def _is_cpu_with_glibc(device: torch.device) -> bool:
    return device.type == "cpu" and platform.libc_ver()[0] == "glibc"
