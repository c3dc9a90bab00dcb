# An EAGLE-3 drafter for a small chat model, in minutes on a laptop. It needs no dataset and no account.
target:
  model: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  max_samples: 224
  validation_samples: 16
  held_out_samples: 48
  max_new_tokens: 128
  batch_size: 112  # two full batches
drafter:
  depth: 3
  vocab_size: 4096
train:
  epochs: 3
  batch_tokens: 512
  optimizer: adamw  # on a CPU, Muon would double the time of such small steps
  save_every: 50
output: runs/quickstart
