"""What opening the data tells the user."""

import sys

from megaloom.core import parallel_state


def say(text: str, *, any_rank: bool = False) -> None:
    if any_rank or not parallel_state.is_initialized() or parallel_state.current().world.rank == 0:
        print(text, file=sys.stderr, flush=True)
