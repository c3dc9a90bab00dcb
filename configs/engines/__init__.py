"""What each engine serves and counts, without torch: the contract in `base`, and one file for each engine."""
