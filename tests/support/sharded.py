"""python -m support.sharded FOLDER...: on two ranks, compare each sharded target with the whole one.

Then each rank in turn keeps the other waiting for longer than the launcher's process group would allow.
"""

import json
import sys
import time
from datetime import timedelta
from pathlib import Path

import torch
from torch.distributed.distributed_c10d import _set_pg_timeout
from torch.distributed.tensor import DTensor

from drafthead.configs.sections.target import TargetSettings
from drafthead.models import ranks
from drafthead.models.batch import Features
from drafthead.models.target.batching import PACKED
from drafthead.models.target.manager import TargetManager

DOCUMENT_LENGTHS_BY_RANK = [(9, 3, 14, 40, 13), (5,)]
TAPS = [1, 3]


def compare(folder):
    """Return how the sharded target in this folder differs from the whole one, and how it ran on the first rank."""
    manager = TargetManager(TargetSettings(model=folder), Path(folder))
    torch.manual_seed(ranks.index())
    documents = [torch.randint(300, (length,)) for length in DOCUMENT_LENGTHS_BY_RANK[ranks.index()]]
    expected = Features.cat(manager.whole().features_of(documents, TAPS))
    manager.shard()
    target = manager.loaded()
    is_packed = target.batching is PACKED  # asked first, as it runs passes of its own
    rows_by_pass = []
    target._layers[0].register_forward_pre_hook(lambda _, inputs: rows_by_pass.append(inputs[0].shape[:2].numel()))
    actual = Features.cat(target.features_of(documents, TAPS))
    error = float((torch.stack(actual.states()) - torch.stack(expected.states())).abs().max())
    return {
        "error": max(ranks.gather([error])),
        "share": local_share(list(target._layers.parameters())),
        "packed": is_packed,
        "rows": sum(rows_by_pass),
    }


def local_share(weights):
    """Return the share of these weights that this rank holds."""
    local_weights = [weight.to_local() if isinstance(weight, DTensor) else weight for weight in weights]
    return sum(weight.numel() for weight in local_weights) / sum(weight.numel() for weight in weights)


if __name__ == "__main__":
    comparisons = [compare(folder) for folder in sys.argv[1:]]
    _set_pg_timeout(timedelta(seconds=0.2))
    ranks.run_on_first_rank(lambda: time.sleep(1))
    time.sleep(ranks.index())
    ranks.wait()
    if ranks.is_first():
        print(json.dumps(comparisons))
