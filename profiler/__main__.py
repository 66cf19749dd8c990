import os
import sys

if __name__ == "__main__":
    # As under the `profiler` command, the modules in the working folder must not shadow those that we import.
    if sys.argv[1:2] == ["run"] and not getattr(sys.flags, "safe_path", False):
        sys.path[0] = os.path.dirname(sys.executable)

    from profiler.cli.main import main

    main()
