"""The sections of a recipe, each with its keys and their documentation."""
