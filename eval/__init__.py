"""Acceptance length, by exact replay or by speculative decoding."""
