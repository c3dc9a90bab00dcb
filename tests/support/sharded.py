"""On two ranks: compare each sharded target with the whole one, and then keep one rank waiting."""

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
from drafthead.models.target.batching import PACKED
from drafthead.models.target.manager import TargetManager


def compare(folder):
    manager = TargetManager(TargetSettings(model=folder), Path(folder))
    torch.manual_seed(ranks.index())
    documents = [torch.randint(300, (length,)) for length in [(9, 3, 14, 40, 13), (5,)][ranks.index()]]
    whole = manager.whole().features_of(documents, [1, 3])
    manager.shard()
    target = manager.loaded()
    packed, passed = target.batching is PACKED, []
    target._layers[0].register_forward_pre_hook(lambda _, inputs: passed.append(inputs[0].shape[:2].numel()))
    pairs = zip(target.features_of(documents, [1, 3]), whole, strict=True)
    error = max(float((a - b).abs().max()) for x, y in pairs for a, b in zip(x.states(), y.states(), strict=True))
    weights = list(target._layers.parameters())
    held = sum((own.to_local() if isinstance(own, DTensor) else own).numel() for own in weights)
    share = held / sum(own.numel() for own in weights)
    return {"error": max(ranks.gather([error])), "share": share, "packed": packed, "rows": sum(passed)}


if __name__ == "__main__":
    found = list(map(compare, sys.argv[1:]))
    _set_pg_timeout(timedelta(seconds=0.2))
    ranks.by_first(lambda: time.sleep(1))
    time.sleep(ranks.index())
    ranks.wait()
    if ranks.is_first():
        print(json.dumps(found))
    torch.distributed.destroy_process_group()  # or its threads may abort the process as it ends
