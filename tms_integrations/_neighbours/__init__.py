"""This user's other processes on the machine's GPUs: who they are, and whose turn it is.

There is no daemon. Each process keeps a notice in a shared folder, and reads the others' notices.
Nothing here imports torch or makes a CUDA call.
"""

from tms_integrations._neighbours.folder import check_folder, read_notices
from tms_integrations._neighbours.notices import Change, Depth, Gift, Notice
from tms_integrations._neighbours.plan import Need
from tms_integrations._neighbours.process import this_process
from tms_integrations._neighbours.turns import Turns

__all__ = [
    "Change",
    "Depth",
    "Gift",
    "Need",
    "Notice",
    "Turns",
    "check_folder",
    "read_notices",
    "this_process",
]
