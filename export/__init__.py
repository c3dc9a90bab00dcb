"""One file per outside format, each mapping both ways."""
