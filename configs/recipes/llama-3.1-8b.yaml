# EAGLE-3 for Llama-3.1-8B, on vLLM and NxDI. Each rank holds the whole target: 16 GB.
# It has not been run at full size, only on a shrunken model of this architecture.
target:
  model: meta-llama/Llama-3.1-8B-Instruct
data:
  sources: []  # put your own traffic here; with none, the run makes its own prompts
  max_samples: 200000
  max_length: 8192
  max_new_tokens: 2048
generation: {temperature: 0.6, top_p: 0.9}  # the model's own; set what you serve with
drafter: {method: eagle3, vocab_size: 32000}
train: {epochs: 4, batch_tokens: 65536, micro_batch_tokens: 8192, learning_rate: 4.0e-4, unroll_depth: 5, save_every: 1000}
eval: {max_new_tokens: 2048, accelerator: H100}
export:
  engines: [vllm, nxdi]
  nxdi: {tensor_parallel: 8, max_model_len: 8192}
output: runs/llama-3.1-8b
