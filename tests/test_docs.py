"""The manual's Python examples run, and its links lead somewhere. hf/trainers/test_guide.py runs finetuning.md's."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def run_example(page):
    first, *rest = re.findall(r"^```python\n(.*?)^```", (ROOT / page).read_text(), re.DOTALL | re.MULTILINE)
    exec("".join([first, *rest]), names := {})
    return {"chat": names.get("chat"), "finite": "out" not in names or bool(names["out"].isfinite().all())}


@pytest.mark.parametrize("page", ["README.md", "docs/api.md", "docs/compat.md", "docs/own-model.md"])
def test_attention_examples(ranks, page):
    assert all(result["finite"] for result in ranks.run(run_example, page))


@pytest.mark.sweep
def test_the_generation_example(pair):
    pytest.importorskip("transformers")
    first, second = (result["chat"] for result in pair.run(run_example, "docs/generation.md"))
    assert "Paris" in first[1]["content"] and "Rome" in first[3]["content"] and second == first


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)# ]*)#?([^) ]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in headings]
