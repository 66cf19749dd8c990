"""The old checkout's version of a function."""


def work():
    return 1
