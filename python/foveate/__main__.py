"""`python -m foveate` is the `foveate` command."""

import sys

from foveate._cli import main

sys.exit(main())
