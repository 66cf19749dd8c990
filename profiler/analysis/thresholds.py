"""The thresholds that several parts of analysis share, each with its reason. Any other stands in the file that uses it.

Shares are of the step.
"""

TINY = 1e-9
"""This stands in for a divisor that is zero."""

# What is worth reporting.

MIN_GAIN = 0.05
"""A smaller gain cannot be confirmed on most machines."""
MIN_COMMON_SHARE = 0.1
"""Every job has some Python, copies, communication and lateness. They count from this share on."""
MIN_PLACE_SHARE = 0.03
"""Once Python is a finding, each place with this share gets its own."""
MIN_SHARE_OF_CAUSE = 0.1
"""A place or an operator with less of a cause's time does not stand for that cause."""
AFFECTED_SHARE = 0.5
"""A finding names the ranks that have this much of the worst rank's time."""
MIN_REPETITIONS = 3
"""Without step marks, work that repeats this often is taken for steps. So many steps also show their own noise."""

# Noise. The rest of it is taken from the spread of the steps, and from the time spent without a core.

CORE_SPEED_NOISE = 0.2
"""Cores share caches and hosts with other work, which changes their speed by this much."""
CORE_SPEED_LASTS_US = 10e6
"""Such a change lasts for up to this long."""
RUN_TO_RUN_NOISE = 0.03
"""A second process of the same job differs by this much, so no range is narrower."""
STARVED_SHARE_AS_NOISE = 0.5
"""On a host that is short of cores, this much of the time without a core can pass for waiting on other ranks."""

# The cost of recording.

USUAL_OVERHEAD = 0.45
"""Recording's share of the time of small operators."""
OVERHEAD_SPREAD = 0.12
"""How far that share varies with the level and the machine."""
MIN_OVERHEAD = 0.1
"""Recording always costs something."""
MAX_OVERHEAD = 0.7
"""An operator that is not recorded still costs something."""

# Memory.

NEARLY_FULL = 0.9
"""Memory counts as full from this share of its limit on."""
UNUSED_RESERVE = 0.2
"""A caching allocator that is not fragmented leaves less than this share of what it has reserved unused."""
MIN_STARVED_SHARE = 0.15
"""From this much time without a core, the host is too busy for shares and gains to be exact."""
