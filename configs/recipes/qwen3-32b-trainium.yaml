# EAGLE-3 for Qwen3-32B while it thinks, on generation 3 of Neuron's vLLM, which AWS supports on Trainium2 and 3.
# The target takes 66 GB, so it is sharded over several devices of 80 GB. For NxDI itself, see qwen3-32b-nxdi.
# It has not been run at full size, only on a shrunken model of this architecture.
target:
  model: Qwen/Qwen3-32B
data:
  sources: []  # put your own traffic here; with none, the run makes its own prompts
  server: null  # the URL of a server of the target; without one, a single rank writes all replies
  max_samples: 100000
  max_length: 8192
  max_new_tokens: 2048  # a short reply would be all thinking
generation:  # the model's own for thinking; set what you serve with
  temperature: 0.6
  top_p: 0.95
  top_k: 20
  template_args: {enable_thinking: true}
drafter: {method: eagle3, vocab_size: 32000}
train: {epochs: 4, batch_tokens: 65536, micro_batch_tokens: 8192, unroll_depth: 5, save_every: 1000}
eval: {max_new_tokens: 2048, accelerator: Trainium2}
export:
  engines: [nxdi]
  nxdi: {generation: 3, tensor_parallel: 32, max_model_len: 8192}
output: runs/qwen3-32b-trainium
