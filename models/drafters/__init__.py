"""The drafter contract, and one file for each method."""
