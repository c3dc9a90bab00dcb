from drafthead.eval.speedup import predict, timing


def test_timing_runs_every_pass_on_this_device(stored_evaluation, trained, target, monkeypatch):
    monkeypatch.setattr(timing, "MAX_REPEATS", 1)
    monkeypatch.setattr(timing, "MAX_CONCURRENCY", 4)
    result = predict(stored_evaluation, target, trained.network, "local", concurrency=3)
    assert result.hardware_label == "this CPU (drafthead's own decoder, timed)"
    assert result.chosen_load.concurrency == 3
    assert len(result.chosen_load.per_token) == len(stored_evaluation.by_depth)
    assert len(result.trees_per_token) == len(stored_evaluation.trees)
    assert min(result.chosen_load.per_token + result.trees_per_token) > 0
