"""Text that is safe to print."""


def printable(text: str) -> str:
    """Names come from the file, and must not be able to steer the terminal."""
    return "".join(map(_shown, text))


def _shown(letter: str) -> str:
    if letter.isprintable() or letter == "\n":
        return letter
    return ascii(letter)[1:-1]  # its escape, without the quotes
