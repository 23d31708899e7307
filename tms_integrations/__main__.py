"""`python -m tms_integrations` is the `tms-integrations` command."""

import sys

from tms_integrations.cli import main

if __name__ == "__main__":
    sys.exit(main())
