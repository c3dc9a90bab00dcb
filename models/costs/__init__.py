"""The sizes and the arithmetic of targets and drafters."""
