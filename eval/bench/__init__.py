"""The A/B test of two running servers, which are called its "sides": the baseline and the candidate.

A "load" is one level of concurrency. A "repeat" sends the same prompts to one side at one load. In reading order:

- `measurement`: what is sent and what is recorded, which is also what a saved side holds.
- `client`, `prometheus` and `runner`: time the replies, read the engine's counters, and take enough repeats.
- `metrics` and `agreement`: the figures of one side.
- `changes`: how each figure moved between the sides, with a confidence interval.
- `guardrails` and `comparison`: hold those changes to their margins.
- `verdict` and `report`: the result in words, as JSON and as a page.
"""
