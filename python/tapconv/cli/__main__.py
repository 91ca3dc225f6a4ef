import sys

from tapconv.cli import main

sys.exit(main())
