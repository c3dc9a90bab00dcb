"""Training a drafter. `job.py` is the stage as a whole, and `trainer.py` the loop."""
