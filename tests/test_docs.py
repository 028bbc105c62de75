import re
from pathlib import Path

from scripts import write_options

ROOT = Path(__file__).parents[1]


def test_the_options_page_is_in_step_with_the_code():
    assert write_options.PAGE.read_text() == write_options.page(), "run scripts.write_options"


def test_links_between_pages_lead_somewhere():
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]:
        for target in re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text()):
            assert (page.parent / target).exists(), f"{page.name}: {target}"
