# EAGLE-3 for Qwen3.5-9B while it thinks, on vLLM. Three layers in four have linear attention. Each rank holds the
# whole text model, without the vision tower: 18 GB. On one machine with eight H100s:
#   sbatch --nodes 1 launch/slurm.sbatch qwen3.5-9b
# It has not been run at full size, only on a shrunken model of this architecture.
target:
  model: Qwen/Qwen3.5-9B
data:
  sources: []  # put your own traffic here; with none, the run makes its own prompts
  max_samples: 100000
  max_length: 8192
  max_new_tokens: 2048  # a short reply would be all thinking
generation:  # set what you serve with
  temperature: 0.6
  top_p: 0.95
  top_k: 20
  template_args: {enable_thinking: true}
drafter: {method: eagle3, vocab_size: 32000, norms: [fc_norm, norm_output]}
train: {epochs: 4, batch_tokens: 65536, micro_batch_tokens: 8192, learning_rate: 4.0e-4, unroll_depth: 5, save_every: 1000}
eval: {max_new_tokens: 2048, accelerator: H100}
export: {engines: [vllm]}
output: runs/qwen3.5-9b
