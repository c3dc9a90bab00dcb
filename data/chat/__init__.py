"""Conversations, and their token ids under a chat template.

`conversation` holds the text, `template` renders it, and `tokenization` turns that into tokens. `transcript` does so
for one turn after another.
"""
