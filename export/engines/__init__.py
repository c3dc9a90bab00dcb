"""The engine contract, and one package for each engine."""
