"""Exports for vLLM."""
