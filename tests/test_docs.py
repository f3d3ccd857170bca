"""The examples in docstrings and in the manual run, and the manual's links lead somewhere."""

import doctest
import importlib
import re
import subprocess
import sys

import pytest

from tests.support import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
WITH_EXAMPLES = [
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")
    for path in sorted((ROOT / "orthoattn").rglob("*.py"))
    if ">>> " in path.read_text("utf-8")
]


def examples(page):
    return "\n".join(
        re.findall(r"```python\n(.*?)```", (ROOT / page).read_text("utf-8"), re.DOTALL)
    )


@pytest.mark.parametrize("module", WITH_EXAMPLES)
def test_a_docstrings_example_gives_what_it_shows(module):
    failed, attempted = doctest.testmod(importlib.import_module(module))
    assert (failed, bool(attempted)) == (0, True)


@pytest.mark.slow
def test_a_variant_from_outside_trains_and_the_command_line_finds_its_plugin(tmp_path):
    def python(*arguments):
        return subprocess.check_output([sys.executable, *arguments], cwd=tmp_path, text=True)

    example = examples("docs/models.md")
    python("-c", example + "assert 'signs' in str(run.variables['frozen'])")
    (tmp_path / "signs.py").write_text(example.partition("config =")[0])
    (tmp_path / "signs-1.dist-info").mkdir()
    (tmp_path / "signs-1.dist-info/METADATA").write_text("Name: signs\nVersion: 1\n")
    (tmp_path / "signs-1.dist-info/entry_points.txt").write_text("[orthoattn.plugins]\ns = signs\n")
    assert "qk: signs" in python("-m", "orthoattn", "configs", "runs/signs")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_to_a_file_and_a_heading(page):
    for target, anchor in re.findall(r"\]\(([^):#]*)#?([^):]*)\)", page.read_text("utf-8")):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text("utf-8").lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).replace(" ", "-") for h in headings]
