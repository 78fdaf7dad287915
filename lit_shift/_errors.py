class InputError(ValueError):
    """A user's file or setting is wrong. The command line prints these without a traceback."""


def check_format(name: object, version: int, newest: int) -> None:
    if version > newest:
        raise InputError(f"{name} has format {version}; upgrade lit_shift to read it")
