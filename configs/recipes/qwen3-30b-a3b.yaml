# EAGLE-3 for a mixture of experts, Qwen3-30B-A3B, on vLLM. Each rank holds the whole target: 61 GB.
# It has not been run at full size, only on a shrunken model of this architecture.
target:
  model: Qwen/Qwen3-30B-A3B
data:
  sources: []  # put your own traffic here; with none, the run makes its own prompts
  max_samples: 100000
  max_length: 8192
  max_new_tokens: 2048  # a short reply would be all thinking
generation:  # the model's own for thinking; set what you serve with
  temperature: 0.6
  top_p: 0.95
  top_k: 20
  template_args: {enable_thinking: true}
# Each further draft wakes more experts in verification, so chains stay short.
drafter: {method: eagle3, depth: 3, vocab_size: 32000, norms: [fc_norm, norm_output]}
train: {epochs: 4, batch_tokens: 65536, micro_batch_tokens: 4096, learning_rate: 6.0e-4, save_every: 1000}
eval: {max_new_tokens: 2048, accelerator: H100}
export: {engines: [vllm]}
output: runs/qwen3-30b-a3b
