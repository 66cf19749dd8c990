width: 256
steps: 12
profile:
  static_param:
    start_step: 10
    end_step: ${steps}
    save_path: ${hydra:runtime.output_dir}/profiling
