"""`python -m profiler`, which does the same as the `profiler` command."""

import os
import sys

if __name__ == "__main__":
    # `python -m` puts the working folder first on the path, unless safe_path is set. As under the `profiler` command,
    # the user's modules in that folder must not shadow those that we import.
    if sys.argv[1:2] == ["run"] and not getattr(sys.flags, "safe_path", False):
        sys.path[0] = os.path.dirname(sys.executable)

    from profiler.cli.main import main

    main()
