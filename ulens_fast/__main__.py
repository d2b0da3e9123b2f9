"""`python -m ulens_fast`, which is the form that `torchrun` and `accelerate launch` start."""

import sys

from .cli import main

sys.exit(main())
