"""What a CSV file needs so that a spreadsheet shows its text as text."""

import re


def defuse(cell: str) -> str:
    """A cell that a spreadsheet would run as a formula gets an apostrophe."""
    is_number = re.fullmatch(r"[+-][\d.]*", cell)
    return "'" + cell if re.match(r"\s*[=+\-@]|[\t\r]", cell) and not is_number else cell
