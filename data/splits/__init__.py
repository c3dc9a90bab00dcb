"""Choose the prompts for training, validation and evaluation."""
