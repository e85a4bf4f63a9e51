"""``python -m tempreg`` is the same as ``tempreg``."""

import sys

from tempreg.cli import main

sys.exit(main())
