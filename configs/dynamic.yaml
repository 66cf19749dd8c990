# Leave this in every job. Nothing is recorded until you ask, or until the job slows down:
#   profiler trigger profiling --steps 3 --wait
profile:
  profile_type: dynamic
  dynamic_param:
    config_path: ./profiling/control    # on a file system that all ranks share
  monitor:
    enable: true
