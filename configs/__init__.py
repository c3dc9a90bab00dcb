"""The recipe schema, its loader and the shipped recipes. Nothing here imports torch."""
