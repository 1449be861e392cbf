"""The text with which the demo shows what it has learned."""

import shlex
from collections.abc import Iterator
from itertools import chain

from megaloom.core.checkpoint.store import saved_steps
from megaloom.models.families.registry import NAMED, provider_name
from megaloom.tools.generate import Sampling, generate
from megaloom.training.config.schema import Config
from megaloom.training.run.folder import RunFolder
from megaloom.training.saved_models import open_source

_PROMPT = "def"


def demo_sample(config: Config) -> Iterator[str] | None:
    """A heading and a sample, but not for a fine-tune, an encoder, a paused run, or one with no tokenizer."""
    if config.model.init_from or config.model.objective()["name"] != "next_token":
        return None
    if config.train.steps not in saved_steps(RunFolder(config.run_dir, config.checkpoint.dir).checkpoints):
        return None
    saved = open_source(config.model.model_copy(update={"init_from": str(config.run_dir)}))
    if saved.tokenizer() is None:
        return None
    command = ["megaloom", "generate", str(config.run_dir), "--prompt", _PROMPT, "--top-p", "0.9"]
    if (provider := provider_name(type(config.model))) not in NAMED:
        command += ["--provider", provider]
    sampling = Sampling(temperature=1.0, top_p=0.9, seed=config.seed)
    heading = f"\nA sample (for more: {shlex.join(command)})\n\n"
    return chain([heading], generate(saved, _PROMPT, sampling, device=config.train.device))
