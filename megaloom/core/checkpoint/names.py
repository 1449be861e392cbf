"""What things are called in a folder of checkpoints."""

import re
import secrets

KEEP = "KEEP"
"""A checkpoint that holds a file of this name is never removed."""

STEP = re.compile(r"step_([0-9]+)")
ASIDE = re.compile(r".*_[0-9].*")
OWN_FILE = re.compile(
    r"index\.(json|crc32|pages)|rank_\d+\.(safetensors|\d+\.pages)|extras\.safetensors|tokenizer|\..*"
)
UNFINISHED = ".unfinished_"


def step_name(step: int) -> str:
    return f"step_{step:08d}"


def unfinished_name() -> str:
    """For a checkpoint that is half written or half removed. No reader takes it for one."""
    return f"{UNFINISHED}{secrets.token_hex(8)}"
