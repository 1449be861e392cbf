import functools

import pytest

from tests.support.commands import write_corpus
from tests.unit.megatron.unbroken import Unbroken


@pytest.fixture(scope="session")
def unbroken(tmp_path_factory):
    """Gives the run of each of `MODELS`, which is trained once."""
    folder = tmp_path_factory.mktemp("unbroken")
    corpus = write_corpus(folder / "corpus")
    return functools.cache(lambda model: Unbroken(model, folder / model, corpus))
