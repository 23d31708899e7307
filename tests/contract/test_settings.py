"""Variables mean what people mean by them, or are refused by name."""

import pytest

from tests.support import GiB, MiB, backup_files, holds, noise, place
from tms_integrations import settings

SWITCHES = [option for option in settings.OPTIONS if isinstance(option.default, bool)]


def read(monkeypatch, option, text):
    monkeypatch.setenv(option.variable, text)
    return option.get()


@pytest.mark.parametrize("option", SWITCHES, ids=lambda option: option.variable)
def test_switches(monkeypatch, option):
    for text in "true", "Yes", "1", " on ", "TRUE":
        assert read(monkeypatch, option, text) is True
    for text in "false", "No", "0", " off\n", "FALSE":
        assert read(monkeypatch, option, text) is False
    for text in "maybe", "2", "on off":
        with pytest.raises(ValueError, match=f"{option.variable}.*{text}"):
            read(monkeypatch, option, text)


@pytest.mark.parametrize("option", settings.OPTIONS, ids=lambda option: option.variable)
@pytest.mark.parametrize("text", ["", "  "])
def test_an_empty_value_is_an_unset_one(monkeypatch, option, text):
    monkeypatch.delenv(option.variable, raising=False)
    unset = option.get()
    assert read(monkeypatch, option, text) == unset


@pytest.mark.parametrize(
    ("text", "nbytes"),
    [
        *[(text, 64 * GiB) for text in ("64G", "64 GiB", "64gib", " 64g ", "64Gi", str(64 * GiB))],
        *[("64GB", 64 * 10**9), ("1.5 GiB", 1536 * MiB), ("512M", 512 * MiB), ("1T", 1024 * GiB)],
        *[("0", 0), ("100 B", 100)],
    ],
)
def test_sizes(monkeypatch, text, nbytes):
    assert read(monkeypatch, settings.HOST_LIMIT, text) == nbytes


@pytest.mark.parametrize("text", ["lots", "-1G", "64 GG", "G", "50%", "nan", "1.2.3G", "9" * 5000])
def test_anything_else_is_no_size(monkeypatch, text):
    with pytest.raises(ValueError, match="TMS_HOST_LIMIT"):
        read(monkeypatch, settings.HOST_LIMIT, text)


def test_durations_and_choices(monkeypatch):
    assert read(monkeypatch, settings.RESUME_TIMEOUT, " 2.5 ") == 2.5
    assert read(monkeypatch, settings.BACKUP, " Disk ") == "disk"
    for option, text in (settings.RESUME_TIMEOUT, "-1"), (settings.BACKUP, "tape"):
        with pytest.raises(ValueError, match=option.variable):
            read(monkeypatch, option, text)


@pytest.mark.parametrize(
    ("text", "seconds"),
    [
        *[("30s", 30), ("30", 30), ("10min", 600), ("10 Minutes", 600), ("1.5h", 5400)],
        *[("500ms", 0.5), ("1h30m", 5400), ("1 min 30 s", 90), ("2d", 172800), ("0s", 0)],
        *[("forever", float("inf")), ("Off", None), ("false", None)],
    ],
)
def test_idle_times(monkeypatch, text, seconds):
    assert read(monkeypatch, settings.IDLE_SLEEP, text) == seconds


@pytest.mark.parametrize("text", ["0", "1", "never", "true", "1h30", "1:30", "1,5h", "5 mo", "-1s"])
def test_an_idle_time_that_could_mean_two_things_is_refused(monkeypatch, text):
    with pytest.raises(ValueError, match=r"TMS_IDLE_SLEEP.*forever"):
        read(monkeypatch, settings.IDLE_SLEEP, text)


@pytest.mark.parametrize("text", ["~/spill", "spill", "~/spill/"])
def test_the_folder_may_be_typed_as_in_a_shell(saver, tag, tmp_path, monkeypatch, text):
    (tmp_path / "spill").mkdir()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("TMS_DISK_BACKUP_DIR", text)
    tensor = place(saver, tag, "cpu", noise(100), keep="disk")
    saver.pause(tag)
    assert backup_files(tmp_path / "spill") and tensor.nbytes


def test_with_no_folder_set_a_new_user_gets_one(run_python, tmp_path):
    code = """
        from tests.support import *
        from tms_integrations import torch_memory_saver as saver

        tensor = place(saver, "a", "cpu", noise(100))
        saver.pause(), saver.resume()
        assert holds(tensor, noise(100))
    """
    (tmp_path / "home").mkdir()
    run_python(
        code, {"TMS_DISK_BACKUP_DIR": None, "XDG_CACHE_HOME": None, "HOME": tmp_path / "home"}
    )


@pytest.mark.parametrize("variable", ["TMS_PACK", "TMS_HOST_LIMIT", "TMS_PROGRESS"])
def test_a_bad_variable_stops_a_pause_before_it_starts(saver, tag, device, variable):
    data = noise(100)
    tensor = place(saver, tag, device, data)
    with pytest.MonkeyPatch.context() as patch, pytest.raises(ValueError, match=variable):
        patch.setenv(variable, "banana")
        saver.pause(tag)
    assert holds(tensor, data)


@pytest.mark.parametrize("text", ["none", " None ", "unlimited", "off"])
def test_the_host_limit_can_be_turned_off_by_name(monkeypatch, text):
    assert read(monkeypatch, settings.HOST_LIMIT, text) is None


@pytest.mark.parametrize(
    ("name", "value", "hint"),
    [
        ("TMS_HOST_LIMIT", "64", "Did you mean 64GiB?"),
        ("TMS_HOST_LIMIT", "1.5", "Did you mean 1.5GiB?"),
        ("TMS_HOST_LIMT", "1G", "Did you mean TMS_HOST_LIMIT?"),
        ("tms_pack", "0", "Did you mean TMS_PACK?"),
        ("TMS_IDLE_RELEASE_CONTEXT", "10min", "without TMS_IDLE_SLEEP"),
        ("TMS_HOST_LIMIT", "0", None),
        ("TMS_HOST_LIMIT", "68719476736", None),
        ("TMS_DISK_BACKUP_CHUNK_MB", "64", None),
        ("TMS_TILE_SERVER", "x", None),
    ],
)
def test_a_likely_mistake_gets_one_warning(saver, tag, monkeypatch, warned, name, value, hint):
    monkeypatch.setenv(name, value)
    settings.warn_of_likely_mistakes.cache_clear()
    for _ in range(2):
        place(saver, tag, "cpu", noise(100))
    assert [name in text and hint in text for text in warned()] == [True] * bool(hint)
