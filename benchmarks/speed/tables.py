"""Results as Markdown."""


def print_table(rows):
    """Each row maps its columns' names to text."""
    columns = list(dict.fromkeys(name for row in rows for name in row))
    for cells in [columns, ["---"] * len(columns), *([row.get(name, "") for name in columns] for row in rows)]:
        print(f"| {' | '.join(cells)} |", flush=True)
