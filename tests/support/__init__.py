"""What the tests share: a tiny target, plain twins of the fast paths, and ways to run commands."""
