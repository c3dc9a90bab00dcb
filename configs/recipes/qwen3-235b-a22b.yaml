# EAGLE-3 for Qwen3-235B-A22B in FP8, on vLLM. A server holds the target's 236 GB on four H200s, and writes the replies
# and their hidden states. The machine's other four train, with only the target's embedding, final norm and head.
# launch/server.sbatch and launch/server-job.yaml start both. `drafthead plan` prints the server's command.
# It has not been run at full size, only on a shrunken model of this architecture.
target:
  model: Qwen/Qwen3-235B-A22B-FP8
data:
  sources: []  # put your own traffic here; with none, the run makes its own prompts
  features: server
  server: {url: "http://127.0.0.1:8000", concurrency: 256}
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
train: {epochs: 4, batch_tokens: 65536, micro_batch_tokens: 8192, learning_rate: 4.0e-4, save_every: 1000}
eval: {max_new_tokens: 2048, accelerator: H200}
export: {engines: [vllm]}
output: runs/qwen3-235b-a22b
