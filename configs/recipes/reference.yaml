# The reference run of docs/results.md: EAGLE-3 for a small chat model, in about an hour on two CPU cores.
# Like the quickstart, it needs no dataset and no account.
target:
  model: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  max_samples: 3200
  validation_samples: 128
  max_new_tokens: 128
drafter:
  depth: 3
  vocab_size: 8192
train:
  epochs: 2
  batch_tokens: 2048
  save_every: 100
output: runs/reference
