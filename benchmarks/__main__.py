import sys

from benchmarks.running.command import main

sys.exit(main())
