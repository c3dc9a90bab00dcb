"""Commands, progress display and the `run` pipeline."""
