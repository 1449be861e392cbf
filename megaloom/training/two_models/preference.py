"""DPO (Rafailov et al. 2023, arXiv:2305.18290), IPO (Azar et al. 2023, arXiv:2310.12036) and SimPO (Meng et al.
2024, arXiv:2405.14734). A provider can have these four methods too."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from megaloom.core.batch import required_field
from megaloom.models import ModelProvider, TokenBatch
from megaloom.training.config.losses import PreferenceConfig


@dataclass(frozen=True)
class Preference:
    provider: ModelProvider
    section: PreferenceConfig

    def frozen_model(self) -> str | None:
        return None if self.section.loss == "simpo" else self.section.reference or self.provider.init_from

    def loss_weights(self) -> dict[str, float | None]:
        of_routers = {name: weight for name, weight in self.provider.loss_weights().items() if name != "lm"}
        return {"preference": 1.0, "margin": None, "accuracy": None, **of_routers}

    def loss_counts(self, batch: Any) -> dict[str, Tensor | float]:
        of_routers = {name: count for name, count in self.provider.loss_counts(batch).items() if name != "lm"}
        pairs = ((required_field(batch, "answer_ids").amax(1) + 1) // 2).sum()
        return {"preference": pairs, "margin": pairs, "accuracy": pairs, **of_routers}

    def loss(self, hidden: Tensor, head: Any, microbatch: TokenBatch) -> None:
        labels, mask = (required_field(microbatch.batch, name) for name in ("labels", "loss_mask"))
        answers = required_field(microbatch.batch, "answer_ids")
        log_ratios = head.log_probs(hidden, labels, mask)
        if self.section.loss != "simpo":
            reference = microbatch.frozen
            assert reference is not None
            log_ratios = log_ratios - reference.head.log_probs(reference.hidden, labels, mask)

        sums, lengths = (
            _by_answer(microbatch.cp.whole(log_ratios), answers),
            _by_answer(answers >= 0, answers),
        )
        lead_in_all, lead_by_token = (-each.diff()[:, 0] for each in (sums, sums / lengths.clamp(min=1)))
        beta, gamma = self.section.beta, 0.5 if self.section.gamma is None else self.section.gamma
        margins = beta * (lead_by_token if self.section.loss == "simpo" else lead_in_all)
        if self.section.loss == "ipo":
            losses = (lead_by_token - 1 / (2 * beta)).square()
        else:
            losses = -F.logsigmoid(margins - gamma if self.section.loss == "simpo" else margins)

        is_pair = lengths[:, 0] > 0
        microbatch.add_loss("preference", (losses * is_pair).sum())
        microbatch.add_loss("margin", margins.detach().sum())
        microbatch.add_loss("accuracy", (margins > 0).sum())


def _by_answer(values: Tensor, answers: Tensor) -> Tensor:
    """The sums over each chosen and rejected answer, [pairs, 2]. Its size is fixed, so most pairs are empty."""
    sums = values.new_zeros(len(values), values.shape[1] // 2 * 2 + 1, dtype=torch.float64)
    return sums.scatter_add(1, answers + 1, values.double())[:, 1:].reshape(-1, 2)
