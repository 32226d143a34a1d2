"""A tools file: fanjoin run "How many days is it from 2027-03-01 to 2027-12-24?" --tools examples/tools.py"""

from datetime import date

from fanjoin import Example, tool


@tool(effect="read")
def weekday(day: date) -> str:
    """Name the day of the week of a date."""
    return day.strftime("%A")


@tool(effect="read")
def days_between(first: date, second: date) -> int:
    """Count the days from one date to another."""
    return (second - first).days


EXAMPLES = [
    Example("What day is 2024-02-29?", '1. weekday("2024-02-29")', ["Thursday"], "A Thursday."),
    Example(
        "How many days is it from 2025-01-01 to 2025-02-01?",
        '1. days_between("2025-01-01", "2025-02-01")',
        [31],
        "31 days.",
    ),
]
