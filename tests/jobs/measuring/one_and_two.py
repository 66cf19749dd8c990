"""Two functions for the compare command that give different results."""


@profile  # noqa: F821  The compare command supplies it.
def one():
    return 1


def two():
    return 2
