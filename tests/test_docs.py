"""Runs the Python in the documents, each page as one program."""

import re

import pytest

from tools.cases.pages import examples
from tools.harness.processes import ROOT

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]


def as_case(page):
    is_slow = any(re.search("SmolLM2|diffusers", code) for code in examples(page))
    return pytest.param(page, id=page.name, marks=[pytest.mark.slow] if is_slow else [])


@pytest.mark.parametrize("page", [as_case(page) for page in PAGES if examples(page)])
def test_examples_run(page, tmp_path, monkeypatch):
    for optional in re.findall(
        r"^import (torch|jax|transformers|diffusers|flax)$", page.read_text(), re.MULTILINE
    ):
        pytest.importorskip(optional)
    monkeypatch.chdir(tmp_path)
    script = tmp_path / "page.py"  # a file, since AutoGraph reads source
    script.write_text("\n".join(examples(page)))
    exec(compile(script.read_text(), script, "exec"), {"__name__": "page"})


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for name, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / name if name else page
        assert target.exists(), name
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", x).replace(" ", "-") for x in headings]


def test_nothing_invites_installing_the_other_package_of_this_name():
    invitation = re.compile(r"""pip3? install (-\S+ )*["']?blocksparse\b|blocksparse\[""")
    folders = ("blocksparse", "buildtools", "bench", "docs", "examples", "src")
    paths = [*ROOT.glob("*"), *(path for name in folders for path in (ROOT / name).rglob("*"))]
    for path in paths:
        if path.suffix in (".py", ".md", ".toml", ".sh", ".h", ".cc", ".cu"):
            assert not invitation.search(path.read_text()), path


def test_the_files_that_the_architecture_names_exist():
    named = re.findall(r"`([\w/]+\.(?:py|h|cc|cu))`", (ROOT / "docs/architecture.md").read_text())
    files = [str(x) for top in ("blocksparse", "src", "tools") for x in (ROOT / top).rglob("*.*")]
    assert named
    assert [name for name in named if not any(x.endswith(f"/{name}") for x in files)] == []
