import pytest

from tms_integrations._neighbours import folder


@pytest.fixture
def entries_folder(tmp_path, monkeypatch):
    """Keeps a test's entries apart from those of the user's real engines."""
    monkeypatch.setattr(folder, "PARENT", tmp_path)
    return folder.check_folder()
