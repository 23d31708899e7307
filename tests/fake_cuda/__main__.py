"""`python -m tests.fake_cuda COMMAND...` runs a command, and its children, over the fake driver."""

import os
import sys

from tests.fake_cuda import environment
from tests.fake_cuda.build import UnavailableError

if len(sys.argv) < 2:
    sys.exit(__doc__)
try:
    variables = environment()
except UnavailableError as error:
    sys.exit(f"The fake driver cannot run here: {error}")
os.execvpe(sys.argv[1], sys.argv[1:], {**os.environ, **variables})
