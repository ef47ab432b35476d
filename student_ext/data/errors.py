"""Users' mistakes, which the commands report in one line."""


class InputError(ValueError):
    """A file, flag or value that its user can put right. The message says how."""


class UnreadableImage(OSError):
    """A file that is missing, or that holds no picture."""


def is_out_of_memory(error: BaseException) -> bool:
    """Say whether an allocation failed, which torch and Pillow report under other types too."""
    phrases = ("out of memory", "allocate memory", "bad_alloc")
    # A file's name, which an OSError appends, is no part of the cause.
    cause = str(getattr(error, "strerror", None) or error).lower()
    return isinstance(error, MemoryError) or any(phrase in cause for phrase in phrases)
