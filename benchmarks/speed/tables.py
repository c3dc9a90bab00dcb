"""Print results as Markdown tables."""


def print_table(rows):
    """Print a Markdown table. Each row maps its columns' names to text."""
    columns = list(dict.fromkeys(name for row in rows for name in row))
    _print_line(columns)
    _print_line(["---"] * len(columns))
    for row in rows:
        _print_line([row.get(name, "") for name in columns])


def _print_line(cells):
    print(f"| {' | '.join(cells)} |", flush=True)
