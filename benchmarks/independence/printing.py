"""Prints a Markdown table row by row, since each takes a while."""


def header(*names: object) -> None:
    row(*map(str, names))
    print("|---" * len(names) + "|")


def row(*cells: object) -> None:
    print(
        f"| {' | '.join(f'{c:.2f}' if isinstance(c, float) else str(c) for c in cells)} |",
        flush=True,
    )
