import itertools
from collections import Counter

from megaloom import pretrain
from megaloom.core.checkpoint import open_checkpoint
from tests.support.proxy import PASSING_FAULTS
from tests.support.s3 import client


def job(config, step=None, *callbacks, **sections):
    changed = config.updated(train={"stop_at_step": step}).updated(**sections)
    return pretrain(changed, callbacks=callbacks, loggers=[])


def on_disk(config, folder):
    return config.updated(run_dir=folder, checkpoint={"dir": None})


def state_of(place):
    checkpoint = open_checkpoint(place)
    sections = checkpoint.index.tensors.items()
    return {(key, name): checkpoint.section(key).read(name) for key, names in sections for name in names}


def keys_in(url):
    """By the test's own client."""
    path = url.removeprefix("s3://")
    return sorted(key.removeprefix(f"{path}/") for key in client().find(path))


def steps_in(url):
    return sorted(
        {key.rpartition("/")[0] for key in keys_in(url) if "step_" in key and "tokenizer" not in key}
    )


def open_uploads(bucket):
    return sorted(upload["Key"] for upload in client().list_multipart_uploads(bucket.removeprefix("s3://")))


def each_fails_once(faults=PASSING_FAULTS):
    """A rule under which the first try of each change meets the next fault, and so does every fourth read."""
    seen, kinds, reads = Counter(), itertools.cycle(faults), itertools.count()

    def rule(request):
        seen[request] += 1
        is_hit = next(reads) % 4 == 0 if request.method in ("GET", "HEAD") else seen[request] == 1
        return next(kinds) if is_hit else None

    return rule
