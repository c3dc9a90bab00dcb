"""The frozen target, the drafter contract and one file per method."""
