"""The A/B test of two running servers."""
