"""The one Accelerate loop, with its loss, checkpoints and tracking."""
