"""The manual's samples run, its links lead somewhere, and its settings are the real ones."""

import re

import pytest

from tests.conftest import ROOT
from tms_integrations import settings

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]
SAMPLE = re.compile(r"^(?:<!-- needs: (\w+) -->\n)?```python\n(.*?)^```", re.MULTILINE | re.DOTALL)


def samples(*needs):
    return [
        pytest.param(code, id=f"{page.stem}-{index}", marks=[pytest.mark.gpu] * (need == "gpu"))
        for page in PAGES
        for index, (need, code) in enumerate(SAMPLE.findall(page.read_text()))
        if need in needs
    ]


def anchors(page):
    prose = re.sub(r"^```.*?^```", "", page.read_text(), flags=re.MULTILINE | re.DOTALL)
    titles = re.findall(r"^#+ (.*)", prose, re.MULTILINE)
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


@pytest.mark.parametrize("code", samples("", "gpu"))
def test_a_sample_runs(run_python, code):
    env = {}
    if "from torch_memory_saver" in code and "compat.install()" not in code:
        from tests.compat.launch import overlay_variables

        env = overlay_variables()
    if "cuda" not in code or "cuda.is_available" in code:
        from tests import fake_cuda

        env |= {"CUDA_VISIBLE_DEVICES": ""} if fake_cuda.active() else {}  # it computes nothing
    assert "Traceback" not in run_python(code, env, fresh=True).stderr


@pytest.mark.parametrize("code", samples("engine"))
def test_a_sample_for_an_engine_imports_only_names_that_we_have(code):
    compile(code, "sample", "exec")
    for line in re.findall(r"^from tms_integrations.*", code, re.MULTILINE):
        exec(line, {})


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        assert not anchor or anchor in anchors(path), f"{target}#{anchor}"


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text()
    assert [page.name for page in PAGES[2:] if f"(docs/{page.name})" not in readme] == []


def test_the_settings_page_lists_every_variable():
    listed = re.findall(r"^\| `(TMS_\w+)`", (ROOT / "docs/settings.md").read_text(), re.MULTILINE)
    assert sorted(listed) == sorted(option.variable for option in settings.OPTIONS)
