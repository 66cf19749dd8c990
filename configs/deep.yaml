# Memory and Python stacks on one rank. Stacks make the recorded steps much slower.
profile:
  ranks: [0]
  static_param:
    level: level2
    start_step: 10
    end_step: 13            # three steps are enough to show a leak
