# EAGLE-3 for gpt-oss-20b, on vLLM. Its MXFP4 experts are widened as they load, so each rank holds 42 GB.
# For one pod with eight H100s, put gpt-oss-20b in the place of recipe.yaml in launch/job.yaml.
# It has not been run at full size, only on a shrunken model of this architecture.
target:
  model: openai/gpt-oss-20b
data:
  sources: []  # put your own traffic here; with none, the run makes its own prompts
  max_samples: 100000
  max_length: 8192
  max_new_tokens: 2048  # a short reply would be all reasoning
generation:  # set what you serve with
  temperature: 1.0
  template_args: {reasoning_effort: medium}
# Each further draft wakes more experts in verification, so chains stay short.
drafter: {method: eagle3, depth: 3, vocab_size: 32000, norms: [fc_norm, norm_output]}
train: {epochs: 4, batch_tokens: 65536, micro_batch_tokens: 8192, learning_rate: 5.0e-4, save_every: 1000}
eval: {max_new_tokens: 2048, accelerator: H100}
export: {engines: [vllm]}
output: runs/gpt-oss-20b
