"""`drafthead plan`: the memory, disk and time that a run will need. `estimate.py` puts the answer together."""
