"""What Lightning 2.6 gets wrong or lacks. Each workaround says what would end it.

`private.py` has every private name of Lightning that the package uses.
"""
