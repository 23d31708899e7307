"""The core's tags, zones and segments."""

import ctypes
import functools
from typing import Any, NamedTuple

from tms_integrations._native import abi
from tms_integrations._native.library import array, check, core


class Segment(NamedTuple):
    address: int
    size: int
    tag: str
    device: int
    paused: bool


def require_owner() -> None:
    """Raise in a forked child. Call it before taking a lock, which a fork may have left held."""
    check(core().tmsi_require_owner())


def tag_id(tag: str) -> int:
    """The tag's number. Makes the tag if it is new, and raises in a forked child."""
    number = ctypes.c_int32()
    check(core().tmsi_tag(tag.encode(), ctypes.byref(number)))
    return number.value


def tag_names() -> list[str]:
    names: list[str] = []
    while name := core().tmsi_tag_name(len(names)):
        names.append(name.decode())
    return names


def tag_bytes(tag: str) -> abi.TagBytes:
    found = abi.TagBytes()
    check(core().tmsi_tag_stats(tag_id(tag), found))
    return found


@functools.cache
def paused_flags() -> Any:
    """The core's own memory, with one byte for each tag: 1 from the start of a pause on."""
    return (ctypes.c_char * abi.MAX_TAGS).from_address(core().tmsi_paused_flags())


@functools.cache
def paused_flag(tag: str) -> ctypes.c_bool:
    """One tag's byte. It is true while the tag is paused, and reading it costs no call."""
    return ctypes.c_bool.from_buffer(paused_flags(), tag_id(tag))


def zone(tag: str, backup: str) -> int:
    return tag_id(tag) * len(abi.BACKUP_KINDS) + abi.BACKUP_KINDS.index(backup)


def zone_parts(number: int) -> tuple[str, str]:
    tag, backup = divmod(number, len(abi.BACKUP_KINDS))
    return core().tmsi_tag_name(tag).decode(), abi.BACKUP_KINDS[backup]


def keep_graphs(tag: str) -> None:
    check(core().tmsi_keep_graphs(tag_id(tag)))


def set_margin(nbytes: int) -> None:
    core().tmsi_set_margin(nbytes)


def shrink(segment: int, unused: list[tuple[int, int]]) -> None:
    """Free the (address, bytes) parts of a segment that nothing will be allocated from again."""
    check(core().tmsi_shrink(segment, *array(abi.Range, unused)), allow=abi.NOT_OURS)


def compact(device: int, wanted_free: int) -> None:
    """Free memory that lies between segments. No other thread may use the device meanwhile."""
    check(core().tmsi_compact(device, wanted_free))


def _segment(raw: abi.Segment) -> Segment:
    tag = core().tmsi_tag_name(raw.tag).decode()
    return Segment(raw.address, raw.size, tag, raw.device, bool(raw.paused))


def segments() -> list[Segment]:
    """Every segment of every tag."""
    count = ctypes.c_size_t(0)
    while True:
        found = (abi.Segment * count.value)()
        check(core().tmsi_segments(found, len(found), ctypes.byref(count)))
        if count.value <= len(found):
            return [_segment(raw) for raw in found[: count.value]]


def segment_at(address: int) -> Segment | None:
    """The segment that holds an address, or None. Waits for a transfer of its tag to end."""
    raw = abi.Segment()
    return (
        _segment(raw) if check(core().tmsi_segment_at(address, raw), allow=abi.NOT_OURS) else None
    )


def owns(address: int) -> bool:
    """Whether an address belongs to any tag. Never waits."""
    return bool(core().tmsi_owns(address))
