"""Run on two ranks: pool a source, and write down on each whether it read the source itself, and what it got."""

import json
import sys
from pathlib import Path
from unittest.mock import patch

from drafthead.configs.sections.data import DataSettings
from drafthead.data.splits.pool import Pool
from drafthead.data.splits.source_cache import parse_sources
from drafthead.errors import InputError
from drafthead.models import ranks


def outcome(source, folder):
    with patch.object(Pool, "of_sources", wraps=Pool.of_sources) as of_sources:
        try:
            parsed = parse_sources(DataSettings(sources=[source], max_unusable=0.5), folder)
        except InputError as error:
            return error.cause
    prompts = [conversation.messages[0].content for conversation in parsed.pool]
    return {"reads": of_sources.call_count, "prompts": prompts, "skipped": parsed.unreadable.counts}


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    outcomes = [outcome(source, folder) for source in sys.argv[2:]]
    (folder / f"rank-{ranks.index()}.json").write_text(json.dumps(outcomes))
    ranks.wait()
