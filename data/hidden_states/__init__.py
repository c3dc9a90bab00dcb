"""The target's hidden states for the prepared data."""
