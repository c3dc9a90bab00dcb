"""A drafter's folder and its fingerprint."""

import pytest
import torch

from drafthead.configs.sections.drafter import DrafterSettings
from drafthead.configs.sections.target import TargetSettings
from drafthead.errors import InputError
from drafthead.export.exporter import export_drafter
from drafthead.export.opening import open_drafter
from drafthead.models.drafters.checkpoint import Record, TrainedDrafter
from drafthead.models.drafters.registry import build, configure
from drafthead.models.target.model import load_target
from support import tiny, toy_method, twins


def trained(network, target):
    return TrainedDrafter(network, Record(target=target.identity, training=None))


def test_a_saved_drafter_opens_as_it_was(target, any_drafter, tmp_path):
    drafter = trained(any_drafter, target)
    drafter.save(tmp_path / "drafter")
    opened = TrainedDrafter.load(tmp_path / "drafter")
    assert opened.network.config == any_drafter.config
    assert opened.fingerprint == drafter.fingerprint


@torch.no_grad()
def test_the_fingerprint_follows_every_weight(target, any_drafter):
    drafter = trained(any_drafter, target)
    fingerprints = [drafter.fingerprint]
    for weight in any_drafter.parameters():
        weight.view(-1)[0] += 1  # one value only, as training may move few rows of a table
        fingerprints.append(drafter.fingerprint)
    assert len(set(fingerprints)) == len(fingerprints)


def test_the_fingerprint_follows_the_draft_vocabulary(target, any_drafter):
    drafter = trained(any_drafter, target)
    fingerprint = drafter.fingerprint
    any_drafter.vocabulary[-1] += 1
    assert drafter.fingerprint != fingerprint


@pytest.mark.parametrize("engine", ["vllm", "nxdi"])
@pytest.mark.parametrize(
    "settings", [{"method": "eagle3", "taps": [2, 5]}, {"method": "eagle"}, {"method": "medusa"}], ids=str
)
def test_an_export_has_its_drafters_fingerprint(settings, engine, tmp_path):
    """An export may fold scales into a weight, add a tap, spread a head over the vocabulary, or copy the target's."""
    folder = tiny.save(tiny.random_model(num_hidden_layers=8), tmp_path / "target")
    target = load_target(TargetSettings(model=str(folder)))
    network = build(configure(DrafterSettings(vocab_size=32, **settings), target.identity, target.layer_config))
    network.tie_to_target(target.embedding, target.teacher.weight)
    if not network.config.borrows_head:
        network.vocabulary.add_(250)
    network.prepare_warm_start(twins.batch_of(target, network, twins.documents(target, 1)))  # which sets the scales
    drafter = trained(network, target)
    export_drafter(drafter, engine, tmp_path / "export")
    assert open_drafter(tmp_path / "export").fingerprint == drafter.fingerprint


@pytest.mark.parametrize("any_drafter", [toy_method.NAME], indirect=True)
def test_drafters_that_the_first_release_could_not_tell_apart_share_no_fingerprint(target, any_drafter):
    drafter = trained(any_drafter, target)
    assert drafter.fingerprints == [drafter.fingerprint]


def test_a_drafter_of_a_method_that_is_not_registered_is_refused(target, quick_drafter_of, tmp_path):
    with toy_method.toy_method() as method:
        trained(quick_drafter_of(method), target).save(tmp_path / "drafter")
    with pytest.raises(InputError, match=r"method: .*'eagle3', 'eagle', .* or 'draft_model'"):
        TrainedDrafter.load(tmp_path / "drafter")
