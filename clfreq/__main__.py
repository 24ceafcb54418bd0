import sys

from clfreq.cli import main

sys.exit(main())
