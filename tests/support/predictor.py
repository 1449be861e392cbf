"""A saved model's logits for one text at a time."""

import torch

from megaloom.tools.predictor import load_predictor


class Predictor:
    def __init__(self, saved, device, dtype):
        self.passes = load_predictor(saved, device, dtype)
        self.model, self.uses_cache = self.passes.stages[0], self.passes.can_use_cache()

    def next_logits(self, tokens, cache=None):
        caches = [cache] if cache is not None and self.uses_cache else []
        return self.passes.next_logits([torch.tensor([tokens])], caches)[0][0].cpu().double()
