"""Users' mistakes, which the commands report in one line."""


class InputError(ValueError):
    """A file, flag or value that its user can put right. The message says how."""


class UnreadableImage(OSError):
    """A file that is missing, or that holds no picture."""
