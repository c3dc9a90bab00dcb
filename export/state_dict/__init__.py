"""The names and shapes under which other formats store a drafter's tensors."""
