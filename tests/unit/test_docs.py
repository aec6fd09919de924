import re
import tomllib
from importlib import import_module

import pytest

from docs.make_reference import REFERENCE_PATH, build_reference, list_public_names
from docs.make_results import PAGE_PATHS, build_page
from nnunet_meta.cli import build_parser
from tests.helpers.manual import PAGES, list_commands
from tests.helpers.paths import REPOSITORY

DOCS = REPOSITORY / "docs"


def test_docs_import_only_public_names():
    imports = [match for page in PAGES for match in re.findall(r"from (nnunet_meta\S*) import (\w+)", page.read_text())]
    assert len(imports) > 4
    public = list_public_names()
    assert not [(module, name) for module, name in imports if name not in public.get(module, ())]
    assert all(hasattr(import_module(module), name) for module, names in public.items() for name in names)


def test_reference_matches_code():
    assert REFERENCE_PATH.read_text() == build_reference(), "Run python docs/make_reference.py"


@pytest.mark.parametrize("path", PAGE_PATHS, ids=lambda path: path.name)
def test_result_tables_match_raw_rows(path):
    assert path.read_text() == build_page(path), "Run python docs/make_results.py"


def list_anchors(page):
    headings = re.findall(r"^#+ (.+)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(REPOSITORY)))
def test_link_targets_exist(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert page == PAGES[0] or target.resolve().is_relative_to(DOCS), f"The site lacks {path}"
        assert not anchor or anchor in list_anchors(target), f"{path}#{anchor}"


def test_documented_commands_parse():
    commands = [words for page in PAGES for program, *words in list_commands(page) if program == "nnunet-meta"]
    assert len(commands) > 40
    parser = build_parser()
    for words in commands:
        assert parser.parse_args(words).command == words[0]


def test_api_page_lists_public_modules():
    assert re.findall(r"^::: (\S+)", (DOCS / "api.md").read_text(), re.MULTILINE) == list(list_public_names())


def test_site_navigation_lists_every_page():
    navigation = tomllib.loads((REPOSITORY / "zensical.toml").read_text())["project"]["nav"]
    assert sorted(DOCS / path for path in re.findall(r"[\w/-]+\.md", str(navigation))) == PAGES[1:]
