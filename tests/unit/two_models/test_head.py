"""The head's log-probabilities and divergence, against autograd over whole logits."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from megaloom.core.comm import Group
from megaloom.core.kernels import cross_entropy
from megaloom.core.microbatch import Microbatch, Output
from megaloom.core.tensor_parallel import TensorParallel, VocabParallelHead
from megaloom.models.auto.whole_logits import WholeLogits
from tests.support.tiny import random_weight

ALONE, VOCAB, TOKENS = TensorParallel(Group("alone", (0,), 0, None)), 37, 50
LABELS = (torch.arange(TOKENS) * 7 % VOCAB).masked_fill(torch.arange(TOKENS) % 9 == 0, -100).view(2, -1)
MASK = (torch.arange(TOKENS) % 4 / 2).view(2, -1).double()


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr(cross_entropy, "_CHUNK_ON_CPU", 8 * 64)
    monkeypatch.setattr(cross_entropy, "_EAGER_ON_CPU", 3 * VOCAB)


def model(name, width, cap, tokens=TOKENS):
    head = VocabParallelHead(ALONE, VOCAB, width, init=0.0, bias=True)
    for key, old in list(head.named_parameters()):
        setattr(head, key, torch.nn.Parameter(5 * random_weight(name + key, old.shape)))
    head.cap_logits(cap)
    return Output(random_weight(name, (tokens, width)).mul(5).requires_grad_(), head)


def whole_logits(output):
    head, cap = output.head, output.head._soft_cap
    logits = output.hidden @ head.weight[:VOCAB].T + head.bias[:VOCAB]
    return logits if cap is None else cap * (logits / cap).tanh()


def assert_same(ours, expected, student):
    leaves = student.hidden, student.head.weight, student.head.bias
    found, right = (torch.autograd.grad(loss, leaves) for loss in (ours, expected))
    torch.testing.assert_close((ours, *found), (expected, *right), atol=1e-11, rtol=0)


def divergence(student, teacher, mask, temperature):
    microbatch = Microbatch(None, (0,), {"kl": torch.tensor(0.3, dtype=torch.float64)})
    student.head.add_divergence(microbatch, "kl", student.hidden, teacher, mask, temperature)
    return microbatch.scaled[0] if microbatch.scaled else 0.3 * microbatch.sums[0][1]


@pytest.mark.parametrize("is_fused", [True, False])
@pytest.mark.parametrize("cap", [None, 2.0])
def test_log_probs_take_any_loss(cap, is_fused):
    student = model("student", 5, cap)
    expected = whole_logits(student).log_softmax(1)[range(TOKENS), LABELS.flatten().clamp(min=0)]
    expected = expected.view(2, -1) * MASK * (LABELS != -100)
    hidden, head = student if is_fused else (whole_logits(student), WholeLogits())
    ours = head.log_probs(hidden, LABELS, MASK)
    assert_same(*(each.sum(1).div(50).sigmoid().prod() for each in (ours, expected)), student)
    assert head._scores(hidden, LABELS)[1].flatten().equal(whole_logits(student).argmax(1))


@pytest.mark.parametrize("whole", [None, "student", "teacher"])
@pytest.mark.parametrize(("caps", "temperature"), [((None, None), 1.0), ((2.0, 3.0), 1.7)])
def test_the_divergence_is_torchs(caps, temperature, whole):
    student, teacher = model("student", 5, caps[0]), model("teacher", 9, caps[1])
    ours, theirs = ((whole_logits(each) / temperature).log_softmax(1) for each in (student, teacher))
    by_token = torch.nn.functional.kl_div(ours, theirs.detach(), reduction="none", log_target=True).sum(1)
    given = {"student": student, "teacher": teacher}
    given |= {whole: Output(whole_logits(given[whole]), WholeLogits())} if whole else {}
    assert_same(
        divergence(*given.values(), MASK, temperature), 0.3 * (by_token * MASK.flatten()).sum(), student
    )


def test_a_token_that_the_teacher_rules_out_adds_nothing():
    logits = whole_logits(model("teacher", 9, None)).detach()
    found = [
        divergence(
            model("student", 5, None),
            Output(logits.index_fill(1, torch.tensor(3), low), WholeLogits()),
            MASK,
            1,
        )
        for low in (-torch.inf, -1e4)
    ]
    assert found[0].item() == pytest.approx(found[1].item(), abs=1e-12)


class Largest(TorchDispatchMode):
    elements = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        self.elements = max(self.elements, result.numel() if isinstance(result, torch.Tensor) else 0)
        return result


@pytest.mark.parametrize("loss", ["log_probs", "divergence"])
def test_no_tensor_holds_all_logits_nor_is_any_chunk_kept(loss):
    student, teacher, ones, kept = (
        model("student", 2, None, 200),
        model("teacher", 2, None, 200),
        torch.ones(200),
        [],
    )
    with Largest() as largest:
        with torch.autograd.graph.saved_tensors_hooks(lambda x: kept.append(x.numel()) or x, lambda x: x):
            if loss == "log_probs":
                total = student.head.log_probs(student.hidden, ones.long()).sum()
            else:
                total = divergence(student, teacher, ones, 2.0)
        total.backward()
    assert largest.elements <= 8 * 64 and sum(kept) < 200 * VOCAB / 4
