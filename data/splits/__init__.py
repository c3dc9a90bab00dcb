"""Choose the prompts for training, validation and evaluation.

Start with `selection`, which puts the other modules together: `pool` holds the sources' conversations, `duplicates`
tells which of them share a prompt, `splitter` divides them, and `lengths` measures them. `history` knows what an
earlier drafter was trained on, and `first_release` keeps the rules of older run folders.
"""
