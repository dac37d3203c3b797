"""Numbers as the command line and `doctor` show them."""


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def format_milliseconds(seconds: float) -> str:
    return f"{seconds * 1e3:,.2f} ms"
