"""Run each case's command and prompts with `vllm_forks`, and note the drafts of every round. Usage: FOLDER

On a CPU it mends two faults of the hybrid's parts. Neither is in vLLM's own Python, and a GPU gets neither patch.
"""

from collections import defaultdict

from vllm import SamplingParams, _custom_ops
from vllm.platforms import current_platform
from vllm_forks import count_rounds, run_cases, start_engine

CACHE_BYTES = 10**9


def norm_each_layer_by_its_own_weight():
    """Give the CPU's RMSNorm what CUDA's has: a weight with a row for each layer. It would use the first for all."""
    rms_norm = _custom_ops.rms_norm

    def by_layer(out, states, weight, epsilon):
        parts = zip(out, states, weight, strict=True) if weight.dim() == 2 else [(out, states, weight)]
        for part in parts:
            rms_norm(*part, epsilon)

    _custom_ops.rms_norm = by_layer


def keep_broadcast_booleans():
    """Have Triton's interpreter keep a boolean one when it broadcasts it. DFlash2's selector uses it as a mask."""
    from triton.runtime.interpreter import InterpreterBuilder

    create_splat = InterpreterBuilder.create_splat

    def boolean_splat(builder, result_type, scalar):
        result = create_splat(builder, result_type, scalar)
        if scalar.data.dtype == bool:
            result.data = result.data.astype(bool)
        return result

    InterpreterBuilder.create_splat = boolean_splat


def watch_drafts(worker, rounds):
    """Append to `rounds[request]` how many tokens the target has just written, and the drafts that follow them."""
    speculator = worker.model_runner.speculator
    propose = speculator.propose

    def noting(batch, attention, slots, last_states, taps, num_sampled, *more, **keywords):
        drafts = propose(batch, attention, slots, last_states, taps, num_sampled, *more, **keywords)
        for request, count, row in zip(batch.req_ids, num_sampled.tolist(), drafts.tolist(), strict=True):
            if count:  # else its prompt is not finished
                rounds[request.partition("-")[0]].append((count, row))
        return drafts

    speculator.propose = noting


def serve(case):
    engine = start_engine(case["command"], CACHE_BYTES)
    rounds = defaultdict(list)
    engine.collective_rpc(watch_drafts, args=(rounds,))
    prompts = [{"prompt_token_ids": prompt} for prompt in case["prompts"]]
    answers = engine.generate(prompts, SamplingParams(temperature=0, max_tokens=case["max_tokens"]), use_tqdm=False)
    return {
        "replies": [list(answer.outputs[0].token_ids) for answer in answers],
        "drafts": [rounds[answer.request_id] for answer in answers],
        "rounds": count_rounds(engine),
        "length": engine.model_config.max_model_len,
    }


if __name__ == "__main__":
    if current_platform.is_cpu():
        norm_each_layer_by_its_own_weight()
        keep_broadcast_booleans()
    run_cases(serve)
