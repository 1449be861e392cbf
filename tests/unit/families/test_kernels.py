"""The chunked recurrences, sinks and soft caps, against their definitions a token at a time."""

import pytest
import torch
import torch.nn.functional as F

from megaloom.core.costs.tracer import Tracer
from megaloom.core.kernels import recurrence
from megaloom.core.kernels.attention import Scoring, attend
from megaloom.core.kernels.kv_cache import KVCache
from megaloom.core.kernels.recurrence import Sequences


def noise(*shape):
    return torch.randn(shape, dtype=torch.float64)


def sequences(length, has_delta_rule):
    torch.manual_seed(0)
    heads = [noise(2, length, 2, 5), F.normalize(noise(2, length, 2, 5), dim=-1), noise(2, length, 6, 3)]
    rate = torch.tensor([-1e-3, -0.01, -0.1, -1, -16, -500], dtype=torch.float64)
    leaves = [*heads, noise(2, length, 6).exp(), rate, *[noise(2, length, 6).sigmoid()] * has_delta_rule]
    return [leaf.requires_grad_() for leaf in leaves]


def token_by_token(given, documents):
    query, key = (each.repeat_interleave(given.value.shape[2] // each.shape[2], 2) for each in given[:2])
    state, outputs = key.new_zeros(*key[:, 0].shape, given.value.shape[-1]), []
    for token in range(key.shape[1]):
        goes_on = (documents[:, token] == documents[:, token - 1])[:, None]
        state = state * ((given.rate * given.step[:, token]).exp() * goes_on)[..., None, None]
        if given.beta is None:
            written = given.step[:, token, :, None] * given.value[:, token]
        else:
            known = (key[:, token, :, :, None] * state).sum(2)
            written = given.beta[:, token, :, None] * (given.value[:, token] - known)
        state = state + key[:, token, :, :, None] * written[:, :, None]
        outputs.append((query[:, token, :, :, None] * state).sum(2))
    return torch.stack(outputs, 1)


def assert_same_with_gradients(ours, expected, leaves):
    grad = noise(*ours.shape)
    found, wanted = ([each, *torch.autograd.grad(each, leaves, grad)] for each in (ours, expected))
    for first, second in zip(found, wanted, strict=True):
        assert (first - second).norm() <= 1e-10 * second.norm()


@pytest.mark.parametrize("has_delta_rule", [False, True])
@pytest.mark.parametrize("starts", [[0, 200, 400], [0, 1, 63, 64, 65, 128, 200, 200, 330, 399, 400]])
def test_the_chunked_form_is_the_recurrence(has_delta_rule, starts):
    leaves = sequences(200, has_delta_rule)
    given = Sequences(*leaves)
    documents = recurrence.documents_of(given.value, torch.tensor(starts))
    ours, _ = recurrence.scan(given, documents if len(starts) > 3 else None)
    assert_same_with_gradients(ours, token_by_token(given, documents), leaves)


def test_its_cost_is_linear_in_the_length():
    def flops_and_memory(length):
        given = Sequences(*(leaf.detach().to("meta").requires_grad_() for leaf in sequences(length, True)))
        with (tracer := Tracer()):
            tracer.begin()
            recurrence.scan(given)[0].sum().backward()
        return torch.tensor([sum(effort.gemm_flops for effort in tracer.efforts), tracer.memory.peak])

    assert flops_and_memory(1024) / flops_and_memory(256) == pytest.approx(torch.tensor([4, 4]), rel=0.05)


def plain_attention(query, key, value, sinks, documents, window, cap):
    key, value = (each.repeat_interleave(2, 2) for each in (key, value))
    scores = torch.einsum("bihd,bjhd->bhij", query, key) * 0.7
    scores = scores if cap is None else cap * (scores / cap).tanh()
    behind = torch.arange(12)[:, None] - torch.arange(12)
    sees = (
        (behind >= 0) & (behind < (window or 12)) & (documents[:, None, :, None] == documents[:, None, None])
    )
    weights = scores.exp() * sees
    total = weights.sum(-1, keepdim=True) + (0 if sinks is None else sinks.exp()[:, None, None])
    return torch.einsum("bhij,bjhd->bihd", weights / total, value)


@pytest.mark.parametrize(("has_sinks", "cap"), [(True, None), (False, 1.5), (True, 1.5)])
@pytest.mark.parametrize("window", [None, 4])
def test_sinks_and_soft_caps(has_sinks, cap, window):
    torch.manual_seed(0)
    leaves = [noise(2, 12, 4, 5), noise(2, 12, 2, 5), noise(2, 12, 2, 3), *[noise(4)] * has_sinks]
    query, key, value, *sinks = (leaf.requires_grad_() for leaf in leaves)
    sinks, scoring = sinks[0] if sinks else None, Scoring(True, window, 0.7, soft_cap=cap)
    starts = torch.tensor([0, 12, 13, 18, 24], dtype=torch.int32)
    expected = plain_attention(query, key, value, sinks, recurrence.documents_of(query, starts), window, cap)
    ours = attend(query, key, value, scoring, document_starts=starts, sinks=sinks)
    assert_same_with_gradients(ours, expected, leaves)

    cache = KVCache()
    with torch.no_grad():
        cache.attend(query[:1, :11], key[:1, :11], value[:1, :11], scoring, sinks)
        cache.end_pass(11)
        last = cache.attend(query[:1, 11:], key[:1, 11:], value[:1, 11:], scoring, sinks)
    assert torch.allclose(last, expected[:1, 11:], atol=1e-12)
