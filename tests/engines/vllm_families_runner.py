"""Run each case's command and prompts with `vllm_forks`, and note what an EAGLE is given. Usage: FOLDER"""

from vllm import SamplingParams
from vllm_forks import count_rounds, run_cases, start_engine


def watch_fc(worker, inputs):
    """Append to `inputs` what an EAGLE's first layer is given in each pass."""
    if fc := getattr(worker.model_runner.speculator.model.model, "fc", None):
        fc.register_forward_pre_hook(lambda _, arguments: inputs.append(arguments[0].tolist()))


def serve(case):
    engine = start_engine(case["command"])
    fc_inputs = []
    engine.collective_rpc(watch_fc, args=(fc_inputs,))
    first, *others = [{"prompt_token_ids": prompt} for prompt in case["prompts"]]
    greedy = SamplingParams(temperature=0, max_tokens=case["max_tokens"])
    answers = engine.generate(first, greedy, use_tqdm=False) + engine.generate(others, greedy, use_tqdm=False)
    return {
        "replies": [list(answer.outputs[0].token_ids) for answer in answers],
        "rounds": count_rounds(engine),
        "fc_input": fc_inputs[0] if fc_inputs else None,  # for the first prompt
        "length": engine.model_config.max_model_len,
    }


if __name__ == "__main__":
    run_cases(serve)
