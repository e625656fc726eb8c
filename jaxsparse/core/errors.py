"""The error that tells a user's mistake from a bug."""


class InputError(ValueError):
    """An argument, a file or a model is refused. The message says why, and what to do.

    The command prints it as one line. It reports any other `ValueError`, such as NumPy's, as a bug,
    so every refusal that the command can reach has this class.
    """
