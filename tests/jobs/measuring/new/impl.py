"""The new checkout's version of a function."""


def work():
    return 2
