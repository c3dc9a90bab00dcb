"""A drafter's folder and its fingerprint."""

import pytest
import torch

from drafthead.errors import InputError
from drafthead.models.drafters.checkpoint import Record, TrainedDrafter
from support import toy_method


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
        weight.add_(1)
        fingerprints.append(drafter.fingerprint)
    assert len(set(fingerprints)) == len(fingerprints)


@pytest.mark.parametrize("any_drafter", [toy_method.NAME], indirect=True)
def test_drafters_that_the_first_release_could_not_tell_apart_share_no_fingerprint(target, any_drafter):
    drafter = trained(any_drafter, target)
    assert drafter.fingerprints == [drafter.fingerprint]


def test_a_drafter_of_a_method_that_is_not_registered_is_refused(target, quick_drafter_of, tmp_path):
    with toy_method.toy_method() as method:
        trained(quick_drafter_of(method), target).save(tmp_path / "drafter")
    with pytest.raises(InputError, match=r"method: .*'eagle3', 'eagle', 'medusa' or 'draft_model'"):
        TrainedDrafter.load(tmp_path / "drafter")
