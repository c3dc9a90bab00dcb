"""The acceptance length, replayed on text that the target wrote."""
