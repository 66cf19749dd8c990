"""`profiler compare --command`: whole jobs that take turns. It runs beside them, without torch."""
