"""Turn an evaluation into a verdict in words, and into an HTML report."""
