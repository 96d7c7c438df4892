import pytest

from tests.docs.manual import PAGES, README, ROOT, anchors_of, blocks_of, commands_of, links_of

pytestmark = pytest.mark.quick


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_every_link_within_the_project_leads_somewhere(page):
    def leads_somewhere(link):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        return target.exists() and (not anchor or anchor in anchors_of(target))

    assert not [link for link in links_of(page) if "://" not in link and not leads_somewhere(link)]


def test_the_readme_lists_every_page():
    assert not {f"docs/{page.name}" for page in PAGES if page != README} - set(links_of(README))


def test_ci_runs_the_readmes_test_command():
    *_, test_command = commands_of(next(blocks_of(README)))
    assert " ".join(test_command) in (ROOT / ".ci/run").read_text().splitlines()
