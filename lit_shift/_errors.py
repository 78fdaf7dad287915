class InputError(ValueError):
    """A user's file or setting is wrong. The command line prints these without a traceback."""


class KernelError(RuntimeError):
    """The native kernels could not be built or loaded, or they give wrong results."""


def check_format(name: object, version: int, newest: int) -> None:
    if version > newest:
        raise InputError(f"{name} has format {version}; upgrade lit_shift to read it")
