"""Each file observes one thing in the job that torch's trace leaves out, for a capture or for the monitor.

Those that serve a capture follow the lifecycle in base.py.
"""
