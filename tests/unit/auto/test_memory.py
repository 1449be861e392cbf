"""What a rank holds while `prepare_model` fills a module on the meta device."""

import ctypes
import platform
import re
from pathlib import Path
from unittest import mock

import pytest
import torch
import transformers

from megaloom import prepare_model
from megaloom.core import settings
from tests.support.ranks import on_ranks
from tests.unit.auto.support import save

pytestmark = [pytest.mark.slow, pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="needs glibc")]

RANKS, M_MMAP_THRESHOLD = 4, -3
SIZES = {"hidden_size": 512, "intermediate_size": 512, "num_hidden_layers": 16}


def resident(key):
    """Unlike the allocator's count, it has the pages of mapped files too."""
    return 1024 * int(re.search(rf"{key}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def prepare(folder):
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.from_pretrained(folder))
    prepare_model(model, torch.optim.SGD(model.parameters(), 0.1), "zero3", weights=folder)


def peak(tiny, folder):
    # glibc then returns this small model's tensors when they are freed, as it does all those above 32 MiB.
    ctypes.CDLL(None).mallopt(M_MMAP_THRESHOLD, 2**17)
    with settings.override(checked_comm=False, check_shards=False):
        # For what it imports. The allocator must stay as a new process has it.
        with mock.patch("megaloom.training.own_loop.prepare.keep_freed_memory"):
            prepare(tiny)
        before = resident("VmRSS")
        prepare(folder)
    return resident("VmHWM") - before


def test_no_rank_holds_the_whole_model(tmp_path):
    save(tmp_path / "tiny", "mixtral")
    whole = sum(each.nbytes for each in save(tmp_path / "model", "mixtral", **SIZES).parameters())
    for found in on_ranks(RANKS, peak, tmp_path / "tiny", tmp_path / "model"):
        # Its share of the weights and of the gradients, and less than another share on the way.
        assert 1 < found / (whole / RANKS) < 3
