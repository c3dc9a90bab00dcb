"""Exports for AWS NxD Inference."""
