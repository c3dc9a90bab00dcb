"""Read the checkpoints of other trainers."""
