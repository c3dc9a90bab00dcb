"""Read what W&B's real client has written offline."""

import json
import struct
from pathlib import Path
from types import SimpleNamespace

from wandb.proto.wandb_internal_pb2 import Record

BLOCK_BYTES = 32768
HEADER_BYTES = 7
RECORD_ENDS = (1, 4)  # the kinds of piece that are a whole record, or its last piece


def records(folder):
    """Yield the records of an offline run, which are stored as a LevelDB log."""
    data = next(folder.glob("*.wandb")).read_bytes()
    position = HEADER_BYTES
    pieces = b""
    while position + HEADER_BYTES <= len(data):
        left_in_block = -position % BLOCK_BYTES
        if left_in_block < HEADER_BYTES:
            position += left_in_block
        _, length, kind = struct.unpack_from("<IHB", data, position)
        start = position + HEADER_BYTES
        position = start + length
        pieces += data[start:position]
        if kind in RECORD_ENDS:
            yield Record.FromString(pieces)
            pieces = b""


def of_kind(run_records, kind):
    return [getattr(record, kind) for record in run_records if record.WhichOneof("record_type") == kind]


def values(items):
    return {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}


def history(run_records):
    return [values(row.item) for row in of_kind(run_records, "history")]


def offline_runs(folder):
    """Return each attempt that was logged under a folder, the earliest first."""
    attempts = []
    for path in Path(folder).glob("wandb/offline-run-*"):
        logged = list(records(path))
        start = of_kind(logged, "run")[0]
        config = values(start.config.update)
        for record in of_kind(logged, "config"):
            config |= values(record.update)
        rows = history(logged)
        attempt = SimpleNamespace(
            folder=path,
            start=start,
            config=config,
            rows=rows,
            summary={key: value for row in rows for key, value in row.items()},
            x_keys={metric.name or metric.glob_name: metric.step_metric for metric in of_kind(logged, "metric")},
            artifacts=of_kind(logged, "artifact"),
            exit_codes=[record.exit_code for record in of_kind(logged, "exit")],
            content=b"".join(record.SerializeToString() for record in logged),
        )
        attempts.append(attempt)
    return sorted(attempts, key=lambda attempt: attempt.start.start_time.ToNanoseconds())
