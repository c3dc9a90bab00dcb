"""Read prompts, have the target answer them, and store tokens and features."""
