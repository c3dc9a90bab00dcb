"""Small pieces of English that messages and reports share."""


def count_of(count: int, noun: str, plural: str | None = None) -> str:
    """Return a count with its noun: "1 prompt", or "1,200 prompts". Give `plural` if it is not the noun with an s."""
    if count == 1:
        return f"1 {noun}"
    return f"{count:,} {plural or noun + 's'}"
