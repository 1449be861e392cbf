"""Sinks, soft caps and recurrences on CUDA, and the libraries that may run the recurrences."""

import importlib.util
import itertools
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType

import pytest
import torch

from megaloom.core.kernels import block_attention, recurrence, recurrence_libraries
from megaloom.core.kernels.attention import Scoring, attend
from megaloom.core.kernels.recurrence import Sequences
from megaloom.core.kernels.recurrence_libraries import Kind, use_installed
from megaloom.training import job
from tests.cuda.steps import FAMILIES, ON_STAND_IN, PACKED, assert_near_fp64, small, train_each
from tests.cuda.test_kernels import BF16, TOLERANCE, assert_same_with_gradients, error, random
from tests.support.ranks import on_ranks
from tests.unit.families.test_kernels import token_by_token

pytestmark = pytest.mark.cuda

CUDA = torch.device("cuda")


@pytest.mark.parametrize(("cap", "window"), [(None, None), (None, 40), (2.0, 40)])
def test_sinks_and_soft_caps_take_a_fused_kernel(cap, window, monkeypatch):
    """Over more than one of FlexAttention's blocks."""
    torch.manual_seed(0)
    plain = block_attention._scores
    monkeypatch.setattr(
        block_attention, "_scores", lambda query, *rest: None if query.is_cuda else plain(query, *rest)
    )

    def run(query, key, value, sinks):
        starts = torch.tensor([0, 1, 130, 150, 300], dtype=torch.int32, device=query.device)
        return attend(
            query, key, value, Scoring(True, window, 0.3, soft_cap=cap), document_starts=starts, sinks=sinks
        )

    assert_same_with_gradients(
        run, run, random(CUDA, BF16, (2, 150, 2, 16), (2, 150, 1, 16), (2, 150, 1, 16), (2,))
    )


def test_a_soft_capped_block_of_the_ring():
    """Its keys are only some of those behind the output, and some queries see none of them."""
    torch.manual_seed(0)
    tensors = [torch.randn(1, 24, heads, 16).to(BF16) for heads in (2, 2, 1, 1, 2)]
    log_total, results = 3 + torch.rand(1, 24, 2), []
    for device, dtype in ((CUDA, BF16), ("cpu", torch.float64)):
        grad, *heads, output = (each.to(device, dtype) for each in tensors)
        starts = (torch.tensor(each, dtype=torch.int32).to(device) for each in ([0, 7, 7, 24], [0, 0, 9, 24]))
        scoring = block_attention.Visibility(*starts, causal=False), 0.3, 2.0
        term, log_term = block_attention.forward(*heads, *scoring)
        assert (log_term[:, :7] == -torch.inf).all()
        gradients = block_attention.backward(grad, *heads, output, log_total.to(device), *scoring)
        results.append([term, log_term[:, 7:], *gradients])
    assert all(error(*pair) < TOLERANCE[BF16] for pair in zip(*results, strict=True))


def by_definition(query, key, value, step, rate, beta, documents):
    wide = (None if each is None else each.cpu().double() for each in (query, key, value, step, rate, beta))
    return token_by_token(Sequences(*wide), documents.cpu()).to(value)


def chunk_gated_delta_rule(q, k, v, g, beta, scale=None, initial_state=None, cu_seqlens=None):
    assert q.dtype == k.dtype == v.dtype != torch.float32 and q.shape[2] == v.shape[2]
    assert cu_seqlens is None or (len(q) == 1 and cu_seqlens.dtype == torch.int64)
    documents = torch.zeros(q.shape[:2]) if cu_seqlens is None else recurrence.documents_of(q, cu_seqlens)
    query = q * (q.shape[-1] ** -0.5 if scale is None else scale)
    return by_definition(query, k, v, g, torch.ones(()), beta, documents), None


def mamba_chunk_scan_combined(x, dt, A, B, C, chunk_size, seq_idx=None):
    assert seq_idx is None or seq_idx.dtype == torch.int32
    return by_definition(C, B, x, dt, A, None, torch.zeros(x.shape[:2]) if seq_idx is None else seq_idx)


def install_fakes(put, delta_rule=chunk_gated_delta_rule):
    kernels = {
        recurrence_libraries._DELTA_RULE: delta_rule,
        recurrence_libraries._MAMBA: mamba_chunk_scan_combined,
    }
    for place, kernel in kernels.items():
        path, name = place.split(":")
        for prefix in itertools.accumulate(path.split("."), lambda first, second: f"{first}.{second}"):
            put(sys.modules, prefix, module := ModuleType(prefix))
            vars(module).update({name: kernel}, __spec__=ModuleSpec(prefix, None), __path__=[])
    recurrence_libraries._resolve.cache_clear()


def train_with_libraries(config):
    if ON_STAND_IN:
        install_fakes(dict.__setitem__)
        job.is_stand_in = lambda device: False
        job._choose_flash_attention = lambda *_: None
    calls, call = [], recurrence_libraries._call
    recurrence_libraries._call = lambda given, starts: (
        calls.append(given.value.shape[1]) or call(given, starts)
    )
    return train_each(config)[0], calls.count(config.data.seq_length)


@pytest.mark.parametrize(
    ("family", "package", "compiles"), [("qwen3_5", "fla", True), ("nemotron_h", "mamba_ssm", False)]
)
def test_an_installed_library_runs_the_recurrence(family, package, compiles):
    if not ON_STAND_IN and importlib.util.find_spec(package) is None:
        pytest.skip(f"needs {package}")
    sections = {"model": FAMILIES[family], **PACKED}
    [(steps, calls)] = on_ranks(
        1, train_with_libraries, small("bf16", train={"compile": compiles}, **sections)
    )
    assert calls == 4  # Both passes of two microbatches.
    assert_near_fp64(steps, "bf16", **sections)


def ignoring_documents(*tensors, scale, cu_seqlens):
    return chunk_gated_delta_rule(*tensors, scale=scale)


@pytest.mark.parametrize(
    ("kernel", "reason"), [(ignoring_documents, "its results differ"), (None, "it failed with")]
)
def test_a_library_that_is_wrong_or_broken_is_passed_over(kernel, reason, monkeypatch):
    install_fakes(monkeypatch.setitem, kernel)
    [warning] = use_installed(CUDA, BF16, [Kind(True, 16, 16)])
    assert warning.startswith(f"fla is installed, but {reason}") and not any(
        recurrence_libraries._in_use.values()
    )
