"""The `drafthead` command: its sub-commands, what they print, and the `run` pipeline."""
