# Two steps in every thousand, for a long job. Only the last five captures stay on disk.
profile:
  keep_last: 5
  static_param:
    start_step: 100
    end_step: 102
    every: 1000
