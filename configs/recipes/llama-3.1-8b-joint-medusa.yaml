# Medusa heads and a LoRA adapter for Llama-3.1-8B, by self-distillation. This changes the target: serve the export's.
# It has not been run at full size, only on a shrunken model of this architecture.
target:
  model: meta-llama/Llama-3.1-8B-Instruct
data:
  sources: []  # put your own traffic here; with none, the run makes its own prompts
  max_samples: 60000
  validation_samples: 64  # the target answers them anew at each validation
  max_length: 8192
  max_new_tokens: 2048
generation: {temperature: 0}  # NxDI decodes Medusa only greedily
drafter: {method: medusa, depth: 4, vocab_size: 32000}
train:
  epochs: 2
  batch_tokens: 65536
  micro_batch_tokens: 2048
  activation_checkpointing: true  # gradients pass through the target
  learning_rate: 1.0e-3
  save_every: 500
  joint: {recipe: self_distillation, rank: 32, alpha: 16, max_kl: 0.02, min_agreement: 0.95}
eval: {max_new_tokens: 2048, accelerator: H100}
export:
  engines: [vllm, nxdi]
  nxdi: {tensor_parallel: 8, max_model_len: 8192}
output: runs/llama-3.1-8b-joint-medusa
