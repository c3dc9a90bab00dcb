"""Conversations, and their token ids under a chat template."""
