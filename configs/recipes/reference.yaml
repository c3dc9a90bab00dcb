# The reference run of docs/results.md: EAGLE-3 for a small chat model, with no dataset and no account.
# With target.dtype=bfloat16, it takes under two hours on one core of a CPU that multiplies in that format.
target:
  model: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  max_samples: 6144
  validation_samples: 128
  held_out_samples: 128
  max_new_tokens: 128
drafter:
  depth: 3
  vocab_size: 8192
train:
  epochs: 2
  batch_tokens: 3072
output: runs/reference
