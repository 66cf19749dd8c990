# Capture steps 10, 11 and 12 on every rank.
profile:
  ranks: all                # or 0, [0, 8], "0-3,8"
  static_param:
    level: level1           # level0: operators; level1: and shapes; level2: and memory and stacks
    start_step: 10
    end_step: 13            # the first step that is not recorded
    save_path: ${oc.env:PROFILE_DIR,./profiling}
