"""This user's other processes on the machine's GPUs: who they are, and whose turn it is.

There is no daemon. Each process keeps an entry in a shared folder, and reads the others' entries.
Nothing here imports torch or makes a CUDA call.
"""

from tms_integrations._neighbours.entries import Depth, Entry, Move, Offer
from tms_integrations._neighbours.folder import check_folder, read_entries
from tms_integrations._neighbours.plan import Need
from tms_integrations._neighbours.process import this_process
from tms_integrations._neighbours.turns import Turns

__all__ = [
    "Depth",
    "Entry",
    "Move",
    "Need",
    "Offer",
    "Turns",
    "check_folder",
    "read_entries",
    "this_process",
]
