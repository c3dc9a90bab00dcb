"""Read what an export holds, and change the evaluation that it is made from."""

import json
import re

import yaml

from drafthead.export.opening import open_drafter
from drafthead.models.drafters.checkpoint import TrainedDrafter
from support.runs import contents, edit_json


def read_resources(folder, variant):
    """Return the resources in one of an export's manifests, by their kind."""
    text = (folder / f"kubernetes-{variant}.yaml").read_text()
    return {resource["kind"]: resource for resource in yaml.safe_load_all(text)}


def read_container(folder, variant="speculative"):
    """Return the server's container in one of an export's manifests."""
    return read_resources(folder, variant)["Deployment"]["spec"]["template"]["spec"]["containers"][0]


def alert_expression(folder):
    """Return the PromQL of the alert on an export's card."""
    rules = re.search(r"^(`{3,})yaml\n(.*?)^\1$", (folder / "README.md").read_text(), re.MULTILINE | re.DOTALL)[2]
    return yaml.safe_load(rules)["groups"][0]["rules"][0]["expr"]


def card_text(export):
    """Return an export's model card."""
    return (export.folder / "README.md").read_text()


def files_naming(folder, text):
    """Return the names of the files under a folder that contain this text."""
    return sorted(path.name for path, content in contents(folder).items() if text.encode() in content)


def for_target(run, model):
    """Return a run's drafter as if it had been trained for a model of this name."""
    drafter = open_drafter(run)
    target = drafter.record.target.model_copy(update={"model": model, "revision": "abc123"})
    return TrainedDrafter(drafter.network, drafter.record.model_copy(update={"target": target}))


def read_evaluation(run):
    """Return the contents of a run's `eval.json`."""
    return json.loads((run / "eval/eval.json").read_text())


def predict(run, engine, **changes):
    """Change the speed-up that a run's evaluation predicts for an engine."""
    speeds = read_evaluation(run)["speedup_by_engine"]
    edit_json(run / "eval/eval.json", speedup_by_engine=speeds | {engine: speeds[engine] | changes})


def predict_chains(run, engine, ranges, **changes):
    """Give the chains of a run's evaluation these ranges of speed-up, for each depth from 1."""
    stored_load = read_evaluation(run)["speedup_by_engine"][engine]["by_load"][0]
    middles = [(low + high) / 2 for low, high in ranges]
    load = stored_load | {
        "concurrency": 1,
        "per_token": middles,
        "per_token_range": ranges,
        "end_to_end": middles,
        "end_to_end_range": ranges,
        "best_depth": middles.index(max(middles)) + 1,
    }
    predict(run, engine, by_load=[load], **changes)
