"""What a model can be seen not to do, refused by name before any rank starts."""

import json
import re
from typing import Any

from torch import nn

from megaloom.core.checkpoint.source import some_of
from megaloom.core.errors import UserError, either
from megaloom.models.auto.attention import OURS
from megaloom.models.auto.blueprint import Blueprint
from megaloom.models.auto.outline import outline_of
from megaloom.models.auto.skeleton import skeleton_of
from megaloom.models.auto.splitting import STYLES, can_be_ours
from megaloom.models.auto.survey import survey_of

SHARD_INSTEAD = "parallel.data_parallel=zero3 shards any model"


def check_layout(blueprint: Blueprint, parallel: Any) -> None:
    name, skeleton = blueprint.name, skeleton_of(blueprint)
    if skeleton.text_config.to_dict().get("layerdrop") or getattr(
        skeleton.text_config, "decoder_layerdrop", 0
    ):
        raise UserError("With layerdrop, ranks would run different layers. Set it to 0 in model.config.")
    if parallel.sequence_parallel:
        raise UserError(
            f"The plans of transformers' models have no parallel.sequence_parallel. Leave it out for {name}."
        )
    if parallel.tp > 1:
        _check_plan(blueprint, parallel.tp)
    if parallel.ep > 1 and not skeleton.experts:
        raise UserError(
            f"{name} has no plan for parallel.ep that megaloom can follow. Use ep 1: {SHARD_INSTEAD}."
        )
    if parallel.pp * parallel.vpp > 1 and not open_cuts(blueprint):
        raise UserError(
            f"More than the residual stream passes between the layers of {name}, so parallel.pp can't cut it. Use pp "
            f"1: {SHARD_INSTEAD}."
        )
    if parallel.cp > 1 and (reason := _why_no_context_parallelism(blueprint)):
        raise UserError(f"{name} can't run with parallel.cp={parallel.cp}: {reason}. Use cp 1.")


def check_packing(blueprint: Blueprint, data: Any) -> None:
    if data.preferences and (leak := survey_of(blueprint).leak):  # Even a lone pair is two documents.
        raise UserError(
            f"In {blueprint.name}, {leak} would carry a pair's chosen answer into its rejected one, so it can't "
            "train on data.preferences. Use a model that keeps packed documents apart."
        )
    if data.reset_attention_mask and data.pack and (leak := survey_of(blueprint).leak):
        key = "data.pack" if data.conversations else "data.reset_attention_mask"
        raise UserError(
            f"In {blueprint.name}, {leak} would carry one packed document into the next. Set {key}=false."
        )


def check_start(blueprint: Blueprint) -> None:
    """For a model that starts from the seed."""
    skeleton = skeleton_of(blueprint)
    unknown = [skeleton.names[parameter] for parameter, start in skeleton.starts.items() if start is None]
    unknown += [name for name, buffer in skeleton.model.named_buffers() if buffer.isnan().any()]
    if unknown:
        raise UserError(
            f"There is no telling how {blueprint.name} initialises {some_of(unknown)}. Build the model with "
            "transformers, save it, and name that folder in model.init_from."
        )


def check_fp8(blueprint: Blueprint) -> None:
    skeleton, survey = skeleton_of(blueprint), survey_of(blueprint)
    if not skeleton.experts and not any(
        can_be_ours(each, skeleton, survey) for each in skeleton.layers.modules()
    ):
        raise UserError(
            f"train.precision=fp8 does nothing: the layers of {blueprint.name} call no plain linear layer. Use bf16."
        )


def out_of_reach(blueprint: Blueprint, of_muon: bool) -> list[str]:
    """Globs for the layers' matrices, routers aside, that the model multiplies by code of its own."""
    skeleton, survey = skeleton_of(blueprint), survey_of(blueprint)
    stacks, left = set(skeleton.experts.values()), []
    for path, module in skeleton.in_layers():
        is_taken = can_be_ours(module, skeleton, survey) or (of_muon and isinstance(module, nn.Linear))
        if not is_taken and module not in stacks:
            left += [name for name, _ in module.named_parameters(path, recurse=False)]
    matrices = (name for name in left if name in survey.multiplied and name not in survey.routers)
    return list(dict.fromkeys(re.sub(r"(?<=\.)\d+(?=\.)", "*", name) for name in matrices))


def turns_by_length(blueprint: Blueprint) -> bool:
    """Whether its rotary frequencies depend on how long the text is, so that earlier keys can't be kept."""
    rotary = json.dumps(skeleton_of(blueprint).text_config.to_dict().get("rope_parameters"))
    return "longrope" in rotary or "dynamic" in rotary


def open_cuts(blueprint: Blueprint) -> list[int]:
    """The numbers of the layers at which a stage may begin."""
    if outline_of(blueprint).stream is None:
        return []
    return sorted(set(range(len(skeleton_of(blueprint).layers) + 1)) - survey_of(blueprint).closed_cuts)


def _check_plan(blueprint: Blueprint, tp: int) -> None:
    skeleton = skeleton_of(blueprint)
    styles = {path: skeleton.style(path) for path, _ in skeleton.in_layers()}
    if not any(styles.values()) and not skeleton.experts:
        raise UserError(
            f"{blueprint.name} has no plan for parallel.tp in transformers. Use tp 1: {SHARD_INSTEAD}."
        )
    for path in (path for path, style in styles.items() if style not in STYLES):
        raise UserError(
            f"megaloom can't split {path} as {styles[path]!r}, which its plan asks. Use tp 1: {SHARD_INSTEAD}."
        )
    heads = skeleton.text_config.to_dict().get("num_attention_heads") or tp
    if heads % tp and any(style == "colwise" and "att" in path for path, style in styles.items()):
        fitting = [size for size in range(1, heads + 1) if heads % size == 0]
        raise UserError(
            f"parallel.tp={tp} does not divide the {heads} heads of {blueprint.name}. Use tp {either(fitting)}."
        )


def _why_no_context_parallelism(blueprint: Blueprint) -> str | None:
    if blueprint.with_images:
        return "an image's tokens would lie on several ranks"
    return why_only_whole_texts(blueprint)


def why_only_whole_texts(blueprint: Blueprint) -> str | None:
    """Why it can't be given a part of a text, with the other tokens' keys and values from elsewhere."""
    survey = survey_of(blueprint)
    if turns_by_length(blueprint):
        return "its rotary frequencies depend on how many tokens it is given"
    if survey.leak and survey.reading.attention == OURS:
        return f"{survey.leak} mixes tokens outside attention"
    if survey.reading.attention != OURS:
        return "its attention is not the usual causal one behind transformers' interface"
    return None if survey.reading.takes_positions else "it counts positions by itself"
