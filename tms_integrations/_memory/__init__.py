"""The one owner of tags, regions, pools, graphs and statistics.

The names below are the internal API: everything above this package uses them, and none of its
modules. Whether a tag is paused is known only to the core, and read from there each time.
"""

from tms_integrations._memory.accounting import stats
from tms_integrations._memory.backups import read_backup
from tms_integrations._memory.checks import device_number
from tms_integrations._memory.figures import Stats, TagStats
from tms_integrations._memory.graphs import capture, graph_pool
from tms_integrations._memory.interrupts import Job
from tms_integrations._memory.progress import Progress, run_with_progress
from tms_integrations._memory.publishing import publish
from tms_integrations._memory.reclaim import trim
from tms_integrations._memory.regions import disable, process_choices, region
from tms_integrations._memory.sharing.holder import is_imported, shares_anything
from tms_integrations._memory.sharing.owner import Holder, holders, is_shared, require_unheld
from tms_integrations._memory.sharing.sending import receive_handle
from tms_integrations._memory.sharing.tensors import TensorOffer, export_tensors, import_tensors
from tms_integrations._memory.tags import (
    any_paused,
    declare,
    is_paused,
    pause_site,
    record_pause_site,
    require_active,
    select,
    size_bytes,
)
from tms_integrations._memory.transfers import (
    pause,
    pause_async,
    prepare,
    resume,
    resume_async,
    watch_whole_process,
)
from tms_integrations._memory.unused import discardable_ranges
from tms_integrations._memory.uploads import Uploader
from tms_integrations._native.registry import Segment, paused_flag, segment_at, segments
from tms_integrations._native.transfers import Options
