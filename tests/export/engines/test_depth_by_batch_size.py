"""An engine that takes a depth for each batch size gets the one that is predicted to be best there."""

import json
import shlex
import shutil

import promql_parser
import pytest

from drafthead.configs.sections.export import ExportSettings
from drafthead.export.exporter import export_drafter
from drafthead.export.opening import open_drafter
from drafthead.export.provenance.measured import summarize_evaluation
from support.export_files import alert_expression, card_text, predict, read_container, read_evaluation

KEY = "num_speculative_tokens_per_batch_size"
# By concurrency, the speed-up per token at depths 1 to 3.
SWEEP = {1: [1.5, 1.8, 2], 4: [1.5, 1.8, 1.9], 16: [1.5, 1.6, 1.4], 64: [1.2, 1.1, 0.9], 256: [0.9, 0.7, 0.6]}


@pytest.fixture
def export(deep_run, tmp_path):
    def call(sweep=SWEEP, engine="vllm", concurrency=1, pays=True, **settings):
        run = shutil.copytree(deep_run("eagle3"), tmp_path / "run")
        loads = []
        for load, speedups in sweep.items():
            figures = dict.fromkeys(["per_token", "end_to_end"], speedups)
            figures |= {f"{name}_range": [[0.8 * value, 1.2 * value] for value in speedups] for name in figures}
            best_depth = 1 + speedups.index(max(speedups))
            loads.append({"concurrency": load, "best_depth": best_depth, "ngram_per_token": 1, **figures})
        best_depth = loads[list(sweep).index(concurrency)]["best_depth"]
        predict(run, engine, by_load=loads, concurrency=concurrency, best_depth=best_depth, pays=pays)
        chosen = ExportSettings(**{engine: settings})
        return export_drafter(open_drafter(run), engine, tmp_path / "out", settings=chosen)

    return call


def speculation(words):
    return json.loads(words[words.index("--speculative-config") + 1])


@pytest.mark.parametrize("concurrency", [1, 16])
def test_each_batch_size_gets_the_depth_of_the_nearest_concurrency(export, concurrency):
    result = export(concurrency=concurrency)
    for words in (shlex.split(result.serve_command), read_container(result.folder)["command"]):
        assert speculation(words)[KEY] == [[1, 8, 3], [9, 32, 2], [33, 128, 1], [129, 256, 0]]
        assert speculation(words)["num_speculative_tokens"] == 3
    assert "3 up to a batch of 8, 2 up to 32, 1 up to 128, and none above that" in card_text(result)


def test_no_depths_by_batch_size_are_recorded_where_a_cut_block_is_not_a_smaller_one(export, tmp_path):
    export()
    evaluation = read_evaluation(tmp_path / "run")
    assert summarize_evaluation(evaluation, "vllm").depth_by_batch_size
    assert not summarize_evaluation(evaluation | {"depths_interact": True}, "vllm").depth_by_batch_size


def test_the_alert_does_not_fire_for_a_sound_server_under_load(export, deep_run):
    at_depth_1, *_, at_depth_3 = (
        chain["acceptance_length"] for chain in read_evaluation(deep_run("eagle3"))["by_depth"][:3]
    )
    assert at_depth_3 > at_depth_1 + 0.02
    floor = promql_parser.parse(alert_expression(export().folder)).rhs.val
    assert floor == pytest.approx(1 + 0.75 * (at_depth_1 - 1), abs=0.005)


@pytest.mark.parametrize(
    "case",
    [{"depth": 2}, {"engine": "nxdi"}, {"pays": False}, {"sweep": {1: [1.5, 1.8, 2], 4: [1.5, 1.8, 1.9]}}],
    ids=["a depth is set", "the engine takes one", "it does not pay", "one is best for all"],
)
def test_one_depth_for_all(export, case):
    assert KEY not in export(**case).serve_command
