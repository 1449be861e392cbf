"""The router of DeepSeek-V3 (arXiv:2412.19437), which GLM and Nemotron share: sigmoid scores, groups and a bias."""

from typing import Any, ClassVar, Literal, Self

from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt, model_validator

from megaloom.models.families.llama import LlamaProvider
from megaloom.models.huggingface import Key
from megaloom.models.layer_config import ExpertsConfig


def router_keys(groups: int, top_groups: int, scale: float, top_k: int) -> list[Key]:
    """The arguments are the family's defaults."""
    return [
        Key("n_group", "expert_groups", groups),
        Key("topk_group", "top_groups", top_groups),
        Key("routed_scaling_factor", "routed_scale", scale),
        Key("num_experts_per_tok", "top_k", top_k),
        Key("norm_topk_prob", "normalize_top_k", True),
    ]


class GroupedRoutingProvider(LlamaProvider):
    training_fields: ClassVar[frozenset[str]] = LlamaProvider.training_fields | {"router_bias_rate"}
    mtp_reads_normed = True

    router_score: Literal["softmax", "sigmoid"] = "sigmoid"
    balance_loss_weight: NonNegativeFloat = 1e-4
    router_bias_rate: NonNegativeFloat = 1e-3
    """At 0 the bias stays as it is, and so it does under `lora`."""

    expert_groups: PositiveInt = 1
    """Cuts the experts into equal groups."""
    top_groups: PositiveInt = 1
    """A token's experts come from this many groups: those whose best scores add up to most."""
    group_best: PositiveInt = 2
    """How many of a group's scores are added."""
    groups_by_logits: bool = False
    """Add its logits instead, as Megatron does where the softmax comes after the choice."""
    routed_scale: PositiveFloat = 1.0
    """Multiplies the chosen experts' weights."""

    @model_validator(mode="before")
    @classmethod
    def _freeze_bias_with_the_model(cls, fields: Any) -> Any:
        is_frozen = isinstance(fields, dict) and fields.get("lora") is not None
        return {"router_bias_rate": 0.0} | fields if is_frozen and cls._has_experts(fields) else fields

    @classmethod
    def _has_experts(cls, fields: dict[str, Any]) -> bool:
        return bool(fields.get("num_experts", cls.model_fields["num_experts"].default))

    @model_validator(mode="after")
    def _check_router(self) -> Self:
        if self.num_experts and self.lora is not None and self.router_bias_rate:
            raise ValueError("model.lora freezes the model, router and all. Set model.router_bias_rate=0.")
        for name in () if self.num_experts else ("expert_groups", "top_groups", "routed_scale"):
            if self._is_changed(name):
                raise ValueError(f"model.{name} has no effect with model.num_experts=0. Remove it.")
        for name in ("group_best", "groups_by_logits"):
            if self.expert_groups == 1 and self._is_changed(name):
                raise ValueError(f"model.{name} has no effect with model.expert_groups=1. Remove it.")
        if self.sinkhorn and self.top_groups < self.expert_groups:
            raise ValueError("model.sinkhorn chooses among all experts. Remove it, or model.expert_groups.")
        return self

    @property
    def experts_config(self) -> ExpertsConfig:
        groups = {"groups": self.expert_groups, "top_groups": self.top_groups}
        groups |= {"group_best": self.group_best, "groups_by_logits": self.groups_by_logits}
        return super().experts_config.updated(keeps_bias=True, scale=self.routed_scale, **groups)

    def all_experts(self) -> dict[str, Any]:
        return super().all_experts() | {"top_groups": self.expert_groups}

    def shrink(self, changes: dict[str, Any]) -> dict[str, Any]:
        if count := changes.get("num_experts"):
            is_limited = self.top_groups < self.expert_groups and count % 2 == 0
            changes = changes | {"expert_groups": 1 + is_limited, "top_groups": 1}
            changes |= {"group_best": min(self.group_best, 2) if is_limited else 2}
            changes |= {"groups_by_logits": self.groups_by_logits and is_limited}
        return super().shrink(changes)
