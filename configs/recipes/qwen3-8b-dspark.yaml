# DSpark for Qwen3-8B, with the settings that its authors published. Each rank holds the whole target: 16 GB.
# For DFlash2 or DFlash, see docs/block-drafters.md.
# It has not been run at full size, only on a shrunken model of this architecture.
target:
  model: Qwen/Qwen3-8B
data:
  sources: []  # put your own traffic here; with none, the run makes its own prompts
  max_samples: 100000
  max_length: 8192
  max_new_tokens: 2048
generation:  # the model's own without thinking; set what you serve with
  temperature: 0.7
  top_p: 0.8
  top_k: 20
  template_args: {enable_thinking: false}
drafter:
  method: dspark
  depth: 7
  layers: 5
  taps: [2, 10, 18, 26, 34]  # published as 1, 9, 17, 25 and 33, the layers whose outputs these are
  mask_token_id: 151669
  markov_rank: 256
  anchors: 512
  depth_weighting: decay
  decay_length: 4
train:
  loss: tv
  teacher_temperature: 1
  optimizer: adamw
  learning_rate: 6.0e-4
  warmup: 0.04
  epochs: 10
  batch_tokens: 524288  # about the published 512 conversations
eval: {max_new_tokens: 2048, accelerator: H100, drafts: sampled}
export: {engines: [vllm, sglang]}
output: runs/qwen3-8b-dspark
