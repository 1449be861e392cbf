"""The elementwise halves of KL(teacher ‖ student), over a slice of the vocabulary (Hinton et al. 2015)."""

import torch
from torch import Tensor

from megaloom.core.kernels.cross_entropy import blocks, capped, fused
from megaloom.core.kernels.numerics import wide

Caps = tuple[float | None, float | None]
"""The student's and the teacher's soft cap."""


def statistics(student: Tensor, teacher: Tensor, temperature: float, caps: Caps, fuse: bool) -> Tensor:
    """Per row: each model's log-sum-exp, and the teacher's expectation of its lead in logits within this slice."""
    if student.shape[1] == 0:
        nothing = student.new_zeros(len(student), dtype=wide(student.dtype))
        return torch.stack([nothing - torch.inf, nothing - torch.inf, nothing])
    if fuse:
        return fused(_statistics)(student, teacher, temperature, caps)
    return torch.cat(
        [_statistics(student[rows], teacher[rows], temperature, caps) for rows in blocks(student)], 1
    )


def to_gradient_(
    student: Tensor,
    teacher: Tensor,
    log_totals: Tensor,
    weights: Tensor,
    temperature: float,
    caps: Caps,
    fuse: bool,
) -> None:
    """Overwrite the student's logits with the gradient of the divergences, each row's times its weight."""
    if fuse and student.numel():
        fused(_to_gradient_)(student, teacher, log_totals, weights, temperature, caps)
        return
    for rows in blocks(student):
        _to_gradient_(student[rows], teacher[rows], log_totals[:, rows], weights[rows], temperature, caps)


def _softened(logits: Tensor, cap: float | None, temperature: float) -> Tensor:
    return capped(logits, cap).to(wide(logits.dtype)) / temperature


def _statistics(student: Tensor, teacher: Tensor, temperature: float, caps: Caps) -> Tensor:
    ours, theirs = _softened(student, caps[0], temperature), _softened(teacher, caps[1], temperature)
    log_total = theirs.logsumexp(1)
    chances = (theirs - log_total[:, None]).exp()
    # A teacher may rule a token out with a logit of minus infinity.
    lead = torch.where(theirs == -torch.inf, 0, chances * (theirs - ours)).sum(1)
    return torch.stack([ours.logsumexp(1), log_total, lead])


def _to_gradient_(
    student: Tensor, teacher: Tensor, log_totals: Tensor, weights: Tensor, temperature: float, caps: Caps
) -> None:
    ours, theirs = _softened(student, caps[0], temperature), _softened(teacher, caps[1], temperature)
    gradient = (ours - log_totals[0, :, None]).exp_() - (theirs - log_totals[1, :, None]).exp_()
    if caps[0] is not None:
        gradient *= 1 - (ours * (temperature / caps[0])).square()
    student.copy_(gradient.mul_(weights[:, None] / temperature))
