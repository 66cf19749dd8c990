"""The thresholds that decide whether something is a finding, each with its reason.

Shares are of the step. What a fix saves is in detectors/fixes.py.
"""

# What is worth reporting.

MIN_GAIN = 0.05
"""A smaller gain cannot be confirmed on most machines."""
MIN_COMMON_SHARE = 0.1
"""Every job has some Python, copies, communication and lateness. They count from here."""
MIN_SMALL_OPS_SHARE = 0.15
"""Dispatch and autograd take about a tenth of a healthy step."""
MIN_PLACE_SHARE = 0.03
"""Once Python is a finding, each place with this much gets its own."""
MIN_GAIN_US = 200.0
"""The profiler's own step() and its stack samples take up to this much of a recorded step."""
MIN_SHARE_OF_CAUSE = 0.1
"""A place or an operator with less of a cause's time does not stand for it."""
AFFECTED_SHARE = 0.5
"""A finding names the ranks that have this much of the worst rank's time."""
MAX_PLACES = 6
MIN_PACKING_GAIN = 0.3
"""Packing changes the data pipeline and the attention mask, and most batches of texts have a fifth to gain by it."""
MIN_DECODING_SHARE = 0.4
"""Below this part of decoding, reading the weights is not what bounds it."""
USABLE_SPARE_MEMORY = 0.5
"""The size of activations is estimated from shapes, and can be off by a factor of two."""

# The roofline.

FLOPS_COVERAGE = 0.8
"""With FLOPs for less of the time in matmuls, convolutions and attention, an MFU would be far too low."""
MAX_SHARE_OF_LIMIT = 1.15
"""A boost clock or a part in the cache can beat the stated rate by this much."""
UNCACHED_BYTES = 8e6
"""Smaller tensors may be in a cache, so their rate says nothing of the memory's."""

# Noise. The rest of it is taken from the spread of the steps and from the time spent without a core.

HOST_NOISE_US, DEVICE_NOISE_US = 2000.0, 100.0
"""The scheduler moves a host's times by a millisecond. A device's clock is steady."""
STANDARD_ERRORS = 3
"""A smaller time counts too if it stands this far above its own spread from step to step."""
MIN_SAMPLES = 3
"""One or two stack samples may fall on a line by chance."""
LONG_CALL_US = 100_000
"""Unless they stand for one native call this long, which holds the GIL and is sampled once."""
MIN_SAMPLES_OF_OWN_CODE = 5
"""Code that all ranks run shows this often on one and never on another in one case of 32."""
CORE_SPEED_NOISE, CORE_SPEED_LASTS_US = 0.2, 10e6
"""Cores share caches and hosts with other work, which changes their speed by this much for seconds at a time."""
MAX_STEP_NOISE = 0.15
"""The scheduler can delay single steps by this much of the mean step. A longer delay counts even if it is seen once."""
RUN_TO_RUN_NOISE = 0.03
"""A second process of the same job differs by this much, so no range is narrower."""
STARVED_SHARE = 0.15
"""From this much time without a core, the host is too busy for shares and gains to be exact."""

STARVED_SHARE_AS_NOISE = 0.5
"""On a host that is short of cores, this much of the time without a core can pass for waiting on other ranks."""

# The cost of recording.

USUAL_OVERHEAD = (0.45, 0.12)
"""Recording's share of the time of small operators, and how far that varies with the level and the machine."""
OVERHEAD_LIMITS = (0.1, 0.7)
"""Recording always costs something, and so does an operator that is not recorded."""
MAX_EVENT_COST_US = 5.0
"""With shapes, an event costs about 1 us."""
MAX_DRIFT = 2.0
"""If the events leave a larger factor between recorded and unrecorded steps, the two did different work."""
UNEVEN_STEPS = 0.15
"""A mean step that is this far above the median holds work that only some steps do. Less is jitter."""

# Ranks.

ALIKE_LATENESS = 0.7
"""Ranks with this much of the latest one's delay are named with it. The others would gain nothing yet."""
MIN_LATE_FRACTION = 0.75
"""A straggler is late in this part of the steps, or has this part of all the lateness. Else ranks take turns."""
SLOW_LINK_RATIO = 2.0
"""Transfers of one size differ by less between healthy groups."""
MANY_COLLECTIVES, SMALL_COLLECTIVE_BYTES = 50, 1_000_000
"""So many calls of a size below this spend their time on the link's latency."""
UNMATCHED_SHARE = 0.25
"""With more of the communication unmatched across ranks, it may be waiting."""
TOO_MANY_THREADS = 1.25
"""Runnable threads for each core. Short-lived helpers put a healthy process a little above 1."""
SLOW_DEVICE = 1.07
"""Healthy GPUs of one kind differ by a few percent."""
MIN_COMPARED_US, ALIKE_OPTIMIZER_SIZE = 200.0, 0.01
"""A shorter phase on a device is mostly the gaps between kernels. Shards differ by their padding."""

# Reading a trace.

SMALL_WORK_NS = 20_000
"""An operator that works for less than this at a stretch costs more to issue than to run."""
LONG_STRETCH_NS = 1_000_000
"""Python between two operators takes less. A longer stretch is something else that the program does."""
ONE_OFF_RATIO = 10
"""A call that takes this many times as long as later ones of its operator did one-off work."""
MIN_LOOP_TURNS = 16
"""A model's own code repeats an operator less often without a layer in between."""
MIN_REPETITIONS = 3
"""Without step marks, work that repeats this often is taken for steps."""
UNSEEN_DEVICE_SHARE = 0.05
"""Reading a scalar from the host's memory takes microseconds. With this much time in it, a device is at work."""

# Whole runs.

MIN_STALL_US = 200_000
"""In all. Less is lost to the scheduler in any run."""
LEADING_STARTUP_SECONDS = 20
"""From here a slow start may be told before a slow step. Importing torch alone can take half of that."""
MIN_STARTUP_SECONDS = 2.5
"""Of the job's own start-up, without imports. Building a small model and its optimizer takes less."""
SAME_SLOWDOWN_STEPS = 30
"""Ranks notice one slowdown within this many steps of each other."""
MIN_STEP_GROWTH_BYTES = 256 * 1024
"""In each step of a capture. Less is lists of floats and the like."""
MIN_RUN_GROWTH_BYTES, MIN_GROWTH_POINTS = 100e6, 50
"""In a record from before 0.5, of whose chart `status` keeps this many points. Today the watcher judges growth."""

# Memory.

USABLE_HOST_MEMORY, USABLE_DEVICE_MEMORY = 0.97, 0.92
"""Workspaces do not grow evenly with the batch, and a caching allocator always has some blocks that it cannot use."""
NEARLY_FULL = 0.9
UNUSED_RESERVE = 0.2
"""A caching allocator that is not fragmented uses more of what it has reserved."""
OOM_KILL_SECONDS = 30
"""A job that has lost a worker takes a few seconds to end. An earlier kill in its cgroup was another process's."""
MAX_SMALL_OPS_IN_A_CHAIN = 16
"""Views and scalars lie between two steps of a chain to fuse. With more, the long ones have only lost their core."""
