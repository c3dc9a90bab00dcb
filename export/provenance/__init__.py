"""Where an export came from: its target, its evaluation and the files that it wrote."""
