"""The target's hidden states for the prepared data: where they come from, and their cache on disk."""
