# Qwen3-1.7B distilled as the draft model of Qwen3-32B, on NxDI. The two do not fit one device of 80 GB:
# on several the target is sharded, unless caching its features is faster.
# AWS has ended NxDI's support on Trainium2. For the stack that it supports there, see qwen3-32b-trainium.
# It has not been run at full size, only on a shrunken model of this architecture.
target:
  model: Qwen/Qwen3-32B
data:
  sources: []  # put your own traffic here; with none, the run makes its own prompts
  server: null  # the URL of a server of the target; without one, a single rank writes all replies
  max_samples: 20000  # it knows the language already
  max_length: 8192
  max_new_tokens: 2048  # a short reply would be all thinking
generation:  # the model's own for thinking; set what you serve with
  temperature: 0.6
  top_p: 0.95
  top_k: 20
  template_args: {enable_thinking: true}
drafter: {method: draft_model, init: Qwen/Qwen3-1.7B, depth: 5}
train:
  epochs: 1
  batch_tokens: 65536
  micro_batch_tokens: 8192  # each gathers all of the target
  activation_checkpointing: true
  learning_rate: 2.0e-5
  save_every: 100
eval: {max_new_tokens: 2048, accelerator: Trainium2}
export:
  engines: [nxdi]
  nxdi: {tensor_parallel: 32, max_model_len: 8192}
output: runs/qwen3-32b-nxdi
