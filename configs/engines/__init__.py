"""What each engine serves and counts, without torch: the contract in `base`, and one file for each engine."""

from drafthead.configs.target_facts import TargetFacts as TargetFacts
