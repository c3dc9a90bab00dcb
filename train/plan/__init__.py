"""`drafthead plan`: the memory, disk and time that a run will need."""
