# EAGLE-3 for Llama-3.1-70B, on vLLM and NxDI. The target takes 141 GB, so it is sharded over eight devices of 80 GB.
# It has not been run at full size, only on a shrunken model of this architecture.
target:
  model: meta-llama/Llama-3.1-70B-Instruct
data:
  sources: []  # put your own traffic here; with none, the run makes its own prompts
  server: null  # the URL of a server of the target; without one, a single rank writes all replies
  max_samples: 200000
  max_length: 8192
  max_new_tokens: 2048
  features: live  # cached, a token takes 64 KB
generation: {temperature: 0.6, top_p: 0.9}  # the model's own; set what you serve with
drafter: {method: eagle3, depth: 5, vocab_size: 32000}  # beside so large a target, a draft costs little
train:
  epochs: 3
  batch_tokens: 131072
  micro_batch_tokens: 4096
  activation_checkpointing: true
  learning_rate: 3.0e-4
  save_every: 500
eval: {max_new_tokens: 2048, accelerator: H100}
export:
  engines: [vllm, nxdi]
  vllm: {tensor_parallel: 4}
  nxdi: {tensor_parallel: 32, max_model_len: 8192}
output: runs/llama-3.1-70b
