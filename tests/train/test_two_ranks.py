"""Two ranks train as one does, whatever they shard, and each goes on from the other's checkpoints.

Starting the ranks takes longer than a tiny run, so all cases share one launch.
"""

import json
from typing import NamedTuple

import pytest
from safetensors.torch import load_file
from torch.testing import assert_close

from drafthead.data.reader import read_conversations
from drafthead.export.opening import open_drafter
from support.runs import VARIANTS, assert_same_training, at_step, dying_at, in_one_launch

# Some steps have fewer documents than micro-batches, the ranks cut theirs into different numbers of pieces, and one
# rank has a validation batch fewer.
UNEVEN = ["train.batch_tokens=70", "train.micro_batch_tokens=20", "data.batch_size=7", "data.validation_samples=5"]
SHORT = ["data.max_samples=16", "train.max_steps=7", "eval.trees=[]"]
SHARDED = "train.shard_drafter=true"
LIVE = "data.features=live"
RECOMPUTED = "train.activation_checkpointing=true"
FSDP_LAUNCHER = {"ACCELERATE_USE_FSDP": "true", "FSDP_VERSION": "2", "FSDP_CPU_RAM_EFFICIENT_LOADING": "true"}
# Which passes a step has must not matter for sampled anchors either.
OF_VARIANT = {"dflash": ["drafter.anchors=6", "train.optimizer=adamw"]}


class Case(NamedTuple):
    """A training of which two ranks do all or a part."""

    variant: str
    overrides: tuple = ()  # for the two ranks only
    command: str = "train"
    environment: dict | None = None
    shards_target: bool = False
    begins_on_one: bool = False
    ends_on_one: bool = False


CASES = [
    # First, so that the ranks join under the launcher's variables.
    Case("eagle3", (LIVE,), "run", FSDP_LAUNCHER, shards_target=True),
    Case("draft_model", (LIVE, "target.device_map=auto", RECOMPUTED), "run", shards_target=True),
    *(Case(variant, command="run") for variant in ("eagle", "medusa", "joint", "lora")),
    *(Case(variant) for variant in ("dflash", "dflash2", "dspark")),
    Case("eagle3", begins_on_one=True),
    Case("dflash", (SHARDED, LIVE, "train.fsdp=true"), shards_target=True),
    Case("dflash2", (SHARDED, RECOMPUTED), begins_on_one=True),
    Case("dflash2", (SHARDED,), ends_on_one=True),
    Case("dspark", (SHARDED,), "run"),
    Case("eagle3", (SHARDED,), ends_on_one=True),
    Case("draft_model", (SHARDED,), begins_on_one=True),
]


def settings(variant, output):
    return [*VARIANTS[variant], *OF_VARIANT.get(variant, []), *UNEVEN, *SHORT, f"output={output}"]


def assert_is_best_checkpoint(output):
    """Assert that the finished drafter has the weights of its best checkpoint, which opens as a drafter too."""
    best = output / f"checkpoints/step-{open_drafter(output).training.best_step:08d}"
    assert_close(load_file(output / "drafter/model.safetensors"), open_drafter(best).network.state_dict())


@pytest.mark.slow
def test_two_ranks_equal_one(train, recipe_file, completed, tmp_path, subtests):
    outputs = [tmp_path / str(number) for number in range(len(CASES))]
    for variant in {case.variant for case in CASES}:
        train(*settings(variant, tmp_path / variant))
    commands = []
    for case, output in zip(CASES, outputs, strict=True):
        if case.begins_on_one:
            with dying_at(5):
                train(*settings(case.variant, output))
        arguments = [case.command, recipe_file, *completed(settings(case.variant, output)), *case.overrides, "--json"]
        commands.append((["stop=4", *arguments] if case.ends_on_one else arguments, case.environment or {}))

    for case, output, result in zip(CASES, outputs, in_one_launch(commands), strict=True):
        with subtests.test(str(case)):
            assert result.share == pytest.approx(0.5 if SHARDED in case.overrides else 1, abs=0.01)
            if case.ends_on_one:
                assert max(output.glob("checkpoints/step-*")).name == "step-00000004"
                with at_step(4, lambda: pytest.fail("It did not resume.")):
                    train(*settings(case.variant, output))
            else:
                assert ("Sharding the target's layers over 2 ranks" in result.err) == case.shards_target
                assert ("Resuming after step 3" in result.err) == case.begins_on_one
            assert_same_training(output, tmp_path / case.variant)
            if SHARDED in case.overrides:
                assert_is_best_checkpoint(output)
            if case.command == "run":
                assert json.loads(result.out)["prompts"] == len(read_conversations(output / "data/held_out.jsonl"))
                assert (output / "export/vllm").exists()
