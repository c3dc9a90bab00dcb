# A W&B sweep over how a drafter is trained. Register it, and start an agent on each machine:
#
#   wandb sweep sweep.yaml
#   DRAFTHEAD_RECIPE=mine.yaml wandb agent ENTITY/drafthead/SWEEP_ID
#
# Each trial trains in OUTPUT/trials/RUN_ID, and the replies are written once for all of them.
project: drafthead
program: drafthead
command:
  - ${env}
  - drafthead
  - train
  - ${envvar:DRAFTHEAD_RECIPE}  # W&B stores this file, and so is not told the recipe's path
  - ${args}
method: bayes
run_cap: 12
# All trials are measured on the same replies, to the same depth. Sweep no key of `data` or `generation`, nor
# `drafter.depth`: those change what this figure means.
metric:
  name: validation/best_acceptance_length
  goal: maximize
parameters:
  train.learning_rate:
    distribution: log_uniform_values
    min: 1.0e-4
    max: 1.0e-2
  train.teacher_temperature:
    values: [0.25, 0.5, 1.0]
  train.warmup:
    values: [0.02, 0.05, 0.1]
