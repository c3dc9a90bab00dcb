"""What decoding needs: a key-value cache, sampling, batches of texts and trees of drafts."""
