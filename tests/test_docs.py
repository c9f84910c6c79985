import re

import pytest

from tests.helpers import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


@pytest.mark.parametrize(
    "page", [page for page in PAGES if "```python" in page.read_text()], ids=lambda page: page.name
)
def test_examples_run(page, model, calibration, data, accepted, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    calibration.save("guard.joblib")
    scope = {"model": model, "x_clean": data.clean.x[:300], "y_clean": data.clean.y[:300], "image": accepted[:1]}
    scope |= {"images": data.fresh.x[:60], "labels": data.fresh.y[:60]}
    given = set(scope)
    for block in re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL):
        exec(block, scope)
    assert {"verdict", "trial"} & (set(scope) - given)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE) if anchor else []
        assert not anchor or anchor in [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings]
