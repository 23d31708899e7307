"""Bad arguments and the stated limits: a clear error, and nothing changes."""

import pytest

from tests.support import MiB, allocate, holds, is_mapped, noise, place


def enter(manager):
    with manager:
        pass


@pytest.mark.parametrize("name", ["é" * 127 + "x", "kv cache", "../../etc", "{0} %s $HOME", "重み"])
def test_any_printable_text_is_a_tag(saver, device, folder, name):
    data = noise(1000)
    tensor = place(saver, name, device, data, keep="disk")
    saver.pause(name)
    try:
        assert not is_mapped(tensor) and name in str(saver.stats())
    finally:
        saver.resume(name)
    assert holds(tensor, data) and list(folder.parent.rglob("*")) == [folder]


BAD_TAGS = {
    "empty": ("", ValueError),
    "one byte too long": ("é" * 128, ValueError),
    "huge": ("x" * 10**7, ValueError),
    "null": ("a\0b", ValueError),
    "newline": ("a\nb", ValueError),
    "escape": ("\x1b[31m", ValueError),
    "surrogate": ("\ud800", ValueError),
    "bytes": (b"weights", TypeError),
    "number": (7, TypeError),
    "list": (["weights"], TypeError),
}


@pytest.mark.parametrize("case", BAD_TAGS)
def test_a_bad_tag_is_refused_by_every_method(saver, case):
    name, error = BAD_TAGS[case]
    known = set(saver.stats())
    methods = saver.pause, saver.resume, saver.prepare, saver.resume_async
    for method in (*methods, lambda name: enter(saver.region(name))):
        with pytest.raises(error, match="tag") as caught:
            method(name)
        assert len(str(caught.value)) < 500
    assert set(saver.stats()) == known


def test_a_process_has_1024_tags_and_goes_on_after_the_next_is_refused(run_python, device):
    run_python(f"""
        import pytest
        from tests.support import *
        from tms_integrations import torch_memory_saver as saver

        for number in range(1024):
            with saver.region(f"tag {{number}}", device="{device}"):
                pass
        with pytest.raises(ValueError, match="1,?024"):
            allocate(saver, "one more", "{device}", 1)
        data = noise(1000)
        tensor = place(saver, "tag 1023", "{device}", data, keep="disk")
        saver.pause()
        assert not is_mapped(tensor) and len(saver.stats()) == 1024
        saver.resume()
        assert holds(tensor, data)
    """)


BAD_CALLS = {
    "backup": (lambda saver, tag: saver.pause(tag, backup="cpu"), ValueError, "host.*disk.*none"),
    "backup flag": (lambda saver, tag: saver.pause(tag, backup=True), Exception, "backup"),
    "prepare": (lambda saver, tag: saver.prepare(tag, backup="ram"), ValueError, "backup"),
    "progress": (lambda saver, tag: saver.pause(tag, progress=5), TypeError, "progress"),
    "timeout": (lambda saver, tag: saver.resume(tag, timeout=-1), ValueError, "timeout"),
    "nan": (lambda saver, tag: saver.resume(tag, timeout=float("nan")), ValueError, "timeout"),
    "text": (lambda saver, tag: saver.resume_async(tag, timeout="5"), TypeError, "timeout"),
    "both backups": (lambda saver, tag: enter(saver.region(tag, True, True)), ValueError, "backup"),
    "meta": (lambda saver, tag: enter(saver.region(tag, device="meta")), ValueError, "meta"),
    "no device": (lambda saver, tag: enter(saver.region(tag, device="gpu")), ValueError, "gpu"),
    "absent": (lambda saver, tag: enter(saver.region(tag, device="cuda:63")), Exception, "63|CUDA"),
    "margin": (lambda saver, _: setattr(saver, "memory_margin_bytes", -1), ValueError, "margin"),
    "hook": (lambda saver, _: setattr(saver, "hook_mode", "magic"), ValueError, "hook_mode"),
}


@pytest.mark.parametrize("case", BAD_CALLS)
def test_a_bad_argument_is_named_and_changes_nothing(saver, tag, device, case):
    call, error, words = BAD_CALLS[case]
    tensor = allocate(saver, tag, device, MiB)
    with pytest.raises(error, match=words) as caught:
        call(saver, tag)
    assert isinstance(caught.value, ValueError | TypeError) and is_mapped(tensor)
    saver.pause(tag)
    assert not is_mapped(tensor)
