# An EAGLE-3 drafter for a small chat model, in minutes on a laptop. It needs no dataset and no account.
target:
  model: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  max_samples: 192
  validation_samples: 16
  held_out_samples: 48
  max_new_tokens: 128
drafter:
  depth: 3
  vocab_size: 4096
train:
  epochs: 1  # least squares does most of the work
  batch_tokens: 1024
  save_every: 50
output: runs/quickstart
