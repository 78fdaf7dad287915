class InputError(ValueError):
    """A user's file or setting is wrong. The command line prints these without a traceback."""
