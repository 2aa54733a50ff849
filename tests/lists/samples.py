"""The samples that most lists in these tests hold."""

NAMES = ["a/1.jpg", "my dog 2.jpg", "café, crème.JPEG", "b/it's.png"]
LABELS = [3, 0, -1, 12]


def lines(form, start=0):
    """A line of `form` for each name, label and position, beginning with the one at `start`."""
    rows = list(enumerate(zip(NAMES, LABELS, strict=True)))
    return "".join(form.format(*row, index) + "\n" for index, row in rows[start:] + rows[:start])
