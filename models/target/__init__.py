"""The target: the model that a drafter drafts for, and how it is loaded, placed and read."""
