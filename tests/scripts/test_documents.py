"""The generated documents are current, and the examples in the written ones are valid."""

import json
import re

import pytest
from mkdocs.exceptions import Abort

from polybus.runtime.config import load
from polybus.wire import subjects
from scripts import asyncapi, commands_reference, manual_site, python_reference, settings_reference
from tests.scripts.schemas import DOCUMENT, channel_of, fitting
from tests.support.cluster import ROOT

MESSAGES = DOCUMENT["components"]["messages"].keys() - {"Empty"}


@pytest.mark.parametrize("script", [asyncapi, commands_reference, python_reference, settings_reference])
def test_generated_documents_are_current(script):
    is_current = script.TARGET.read_text(encoding="utf-8") == script.render()
    assert is_current, "run `make docs`"


def test_every_public_class_method_and_property_has_a_docstring():
    items = [item for package in python_reference.PACKAGES for item in python_reference.exported(package)]
    members = [member for item in items if item.is_class for member in python_reference.public_members(item)]
    callables = [member for member in members if member.is_function or "property" in member.labels]
    assert len(callables) > 80
    assert [each.path for each in items + callables if not each.docstring] == []


def test_the_manual_builds_as_a_site_that_can_be_searched(tmp_path):
    manual_site.build(ROOT, tmp_path)
    index = json.loads((tmp_path / "search/search_index.json").read_text(encoding="utf-8"))
    assert "docs/reference/orders.html#the-daily-loss" in {entry["location"] for entry in index["docs"]}


@pytest.mark.parametrize("link", ["missing.md", "README.md#missing"])
def test_a_broken_link_fails_the_site(tmp_path, caplog, link):
    root = tmp_path / "repository"
    root.mkdir()
    (root / "mkdocs.yml").write_text((ROOT / "mkdocs.yml").read_text().partition("\nnav:")[0])
    (root / "README.md").write_text(f"# Title\n\n[A link]({link})\n")
    with pytest.raises(Abort):
        manual_site.build(root, tmp_path / "site")
    assert link in caplog.text


def test_every_reference_in_the_asyncapi_document_resolves():
    for reference in set(re.findall(r'"\$ref": "#/([^"]+)"', json.dumps(DOCUMENT))):
        node = DOCUMENT
        for part in reference.split("/"):
            assert part in node, reference
            node = node[part]


def test_every_public_subject_has_a_channel():
    named = [value for name, value in vars(subjects).items() if name.isupper() and str(value).startswith("pm.v1.")]
    with_a_name = (subjects.GET_BOOK, subjects.GET_TOP, subjects.GET_SERIES)
    assert len({channel_of(f"{subject}.x" if subject in with_a_name else subject) for subject in named}) == len(named)


def examples(page):
    text = (ROOT / "docs/reference" / page).read_text(encoding="utf-8")
    return [*re.findall(r"```json\n(.*?)```", text, re.DOTALL), *re.findall(r'`(\{".*?})`', text)]


def test_every_message_has_a_valid_example():
    others = [text for page in ("arbitrage.md", "recording.md") for text in examples(page) if '"type"' in text[:8]]
    shown = {name for text in others if "…" not in text for name in fitting(MESSAGES, json.loads(text))}
    for text in examples("messages.md") + examples("orders.md") + examples("history.md"):
        names = fitting(MESSAGES, json.loads(text))
        assert names, text
        shown.update(names)
    assert shown == MESSAGES


def test_a_wrong_message_does_not_fit():
    update = json.loads(next(text for text in examples("messages.md") if '"update"' in text))
    update["books"][0]["bids"][0][0] = 0.17
    assert not fitting(MESSAGES, update)


def test_the_example_configuration_loads_with_its_comments_taken_out_too(tmp_path):
    text = (ROOT / "polybus.example.toml").read_text()
    for number, variant in enumerate((text, re.sub(r"(?m)^# (\w+ = |\[\w)", r"\1", text))):
        (path := tmp_path / f"{number}.toml").write_text(variant)
        loaded = load(path, {})
        assert loaded.settings.follow.series == ("btc-updown-5m",) and loaded.is_set("nats_url") == bool(number)


def anchors(page):
    headings = re.findall(r"^#+ (.+)", re.sub(r"(?s)```.*?```", "", page.read_text(encoding="utf-8")), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_every_link_and_anchor_resolves():
    pages = [*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")]
    links = [
        (page, page.parent, link)
        for page in pages
        for link in re.findall(r"\]\((?!https?:)([^)]+)\)", page.read_text(encoding="utf-8"))
    ]
    for pattern in ("*.yml", "*.toml", "deploy/**/*.yml", "deploy/**/*.json", "[lsb]*/**/*.py", "examples/*.py"):
        for file in ROOT.glob(pattern):
            links += [(file, ROOT, link) for link in re.findall(r"\bdocs/[\w/-]+\.\w+(?:#[\w-]+)?", file.read_text())]
    broken, linked = [], set()
    for source, base, link in links:
        path, _, anchor = link.partition("#")
        linked.add(target := (base / path).resolve() if path else source)
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(f"{source.relative_to(ROOT)}: {link}")
    assert not broken
    assert {page.resolve() for page in ROOT.glob("docs/**/*.md")} <= linked


def test_the_map_of_the_code_names_every_package_and_only_what_exists():
    text = (ROOT / "docs/internals/architecture.md").read_text().partition("| To find |")[2].partition("\n\n")[0]
    paths, roots = re.findall(r"`([\w/.]+)`", text), [ROOT / "libs/polybus", ROOT / "services/polybus"]
    assert [path for path in paths if not any((root / path).exists() for root in roots)] == []
    packages = {file.parent.name for root in roots for file in root.glob("*/__init__.py")}
    assert {path.partition("/")[0] for path in paths} == packages
