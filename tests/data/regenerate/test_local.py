"""The loaded target's continuous batching, against plain greedy batch."""

import pytest
import torch
from torch.testing import assert_close

from drafthead.configs.sections.target import GenerationSettings
from drafthead.data.regenerate import local
from drafthead.data.regenerate.local import LocalGenerator, Request
from drafthead.models.decoding import batch
from support import twins


@pytest.mark.parametrize("batch_size", [1, 5, 128])
def test_batched_writing_equals_plain_greedy_and_keeps_the_live_features(target, monkeypatch, batch_size):
    monkeypatch.setattr(batch, "PREFILL_TOKENS", 30)
    requests = [Request(prompt, 9 + i % 7) for i, prompt in enumerate(twins.encoded(target, 16, seed=3))]
    done = []
    generator = LocalGenerator(target, GenerationSettings(), batch_size=batch_size, taps=[1, 3])
    replies = generator.write(requests, done.append)
    assert {reply.finished for reply in replies} == {True, False}
    assert sum(done) == pytest.approx(len(requests))
    for request, reply in zip(requests, replies, strict=True):
        assert reply.tokens == twins.greedy(target, request.prompt, request.max_new_tokens)
        live = target.features(torch.tensor(request.prompt + reply.tokens), [1, 3])
        assert_close(reply.features.states(), live.states(), atol=1e-4, rtol=1e-4)


def test_a_sampled_reply_depends_on_the_seed_and_not_on_the_batch(target):
    requests = [Request(prompt, 12) for prompt in twins.encoded(target, 8, seed=3)]

    def written(**options):
        generator = LocalGenerator(target, GenerationSettings(temperature=1), **options)
        return [reply.tokens for reply in generator.write(requests)]

    assert written() == written(batch_size=3)
    assert written() != written(seed=1)


def test_the_models_own_generation_config_is_ignored(target, monkeypatch):
    (prompt,) = twins.encoded(target, 1, seed=3)
    for key, value in {"repetition_penalty": 5.0, "do_sample": True, "temperature": 9.0}.items():
        monkeypatch.setattr(target.model.generation_config, key, value)
    (reply,) = LocalGenerator(target, GenerationSettings()).write([Request(prompt, 16)])
    assert reply.tokens == twins.greedy(target, prompt, 16)


@pytest.fixture
def rows(monkeypatch):
    """The rows in use at each step of batch."""
    counts = []
    step = batch.DecodingBatch.step

    def counted_step(self, tokens):
        counts.append(len(tokens))
        return step(self, tokens)

    monkeypatch.setattr(batch, "_needs_mask", lambda _: False)  # its probe takes steps too
    monkeypatch.setattr(batch.DecodingBatch, "step", counted_step)
    return counts


def test_a_finished_rows_place_goes_to_the_next_prompt(target, rows):
    requests = [Request(prompt, 2 + i % 11) for i, prompt in enumerate(twins.encoded(target, 60, seed=3))]
    replies = LocalGenerator(target, GenerationSettings(), batch_size=4).write(requests)
    assert sum(rows) == sum(len(reply.tokens) - 1 for reply in replies)
    assert set(rows[:-12]) == {4}  # only the last replies leave it less than full


def test_a_small_cache_takes_fewer_rows_and_changes_no_reply(target, rows, monkeypatch):
    requests = [Request(prompt, 12) for prompt in twins.encoded(target, 9, seed=3)]
    monkeypatch.setattr(type(target), "cache_slots", lambda _: 3 * (batch.HEADROOM + 26))
    replies = LocalGenerator(target, GenerationSettings()).write(requests)
    assert [reply.tokens for reply in replies] == [twins.greedy(target, request.prompt, 12) for request in requests]
    assert max(rows) == 3


@pytest.mark.parametrize(("dropped", "batch_size"), [(0, 2), (3, 128)])
def test_a_later_turn_goes_on_from_the_cache_of_the_one_before(target, monkeypatch, dropped, batch_size):
    """A template that rewrites the history is played by dropping the last tokens of each reply."""
    monkeypatch.setattr(local, "MIN_PREFIX_TOKENS", 20)
    questions = twins.encoded(target, 15, seed=3)
    waiting = {key: Request(questions.pop(), 5 + key) for key in range(3)}
    asked = dict(waiting)
    turns = []
    read = []
    hook = target.model.get_input_embeddings().register_forward_pre_hook(lambda _, ids: read.append(ids[0].numel()))
    generator = LocalGenerator(target, GenerationSettings(), batch_size=batch_size, taps=[1, 3])
    with hook:
        for key, reply in generator.stream(waiting, lambda _: None):
            turns.append((asked[key], reply))
            if questions:
                history = asked[key].prompt + reply.tokens
                asked[key] = waiting[key] = Request(history[: len(history) - dropped] + questions.pop(), 5 + key)
    assert sum(read) < 0.7 * sum(len(request.prompt) + len(reply.tokens) for request, reply in turns)
    for request, reply in turns:
        assert reply.tokens == twins.greedy(target, request.prompt, request.max_new_tokens)
        live = target.features(torch.tensor(request.prompt + reply.tokens), [1, 3])
        assert_close(reply.features.states(), live.states(), atol=1e-4, rtol=1e-4)
