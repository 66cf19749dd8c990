"""Running a benchmark within a time budget, keeping its trials, and making the tables of docs/performance.md.

A benchmark is a module with these names:

    MINUTES     Its default budget, which is at most 20.
    KINDS       The kinds of trial, each with how often it should come among the others.
    FIGURES     The rows of its table, each a `Rate` or a `Median` of one of the values that trials return.
    trial       Called with a kind, a seed and an empty folder. It returns a dictionary of plain values. Under
                `miss` it may say in words what went wrong, and its folder is then kept.
    AT_ONCE     Optional: how many trials run beside each other.
    details     Optional: makes a second table from the trials.
"""
