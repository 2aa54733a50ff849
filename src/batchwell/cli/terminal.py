"""Text that is safe to print."""


def printable(text: str) -> str:
    """Names come from the file, and must not be able to steer the terminal."""
    return "".join(
        letter if letter.isprintable() or letter == "\n" else ascii(letter)[1:-1] for letter in text
    )
