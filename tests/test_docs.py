"""Each page's Python examples run, in order, as one script, against the test servers."""

import re

import pytest

from tests.support import ROOT, run_python

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]

#: Addresses that the examples use: the fixture that stands in, and what the address becomes.
STAND_INS = {
    "https://api.example.com": ("nginx", "{0.https_url}"),
    "http://api.example.com": ("nginx", "{0.url}"),
    "127.0.0.1:6379": ("redis", "127.0.0.1:{0.port}"),
    "127.0.0.1:5432": ("postgres", "127.0.0.1:{0.port}"),
    "127.0.0.1:3306": ("mariadb", "127.0.0.1:{0.port}"),
    "port=5432": ("postgres", "port={0.port}"),
    "port=3306": ("mariadb", "port={0.port}"),
}


def name_of(page):
    return str(page.relative_to(ROOT))


def script_of(page):
    return "\n".join(re.findall(r"^```python\n(.*?)^```", page.read_text("utf-8"), re.M | re.S))


@pytest.mark.parametrize("page", [*filter(script_of, PAGES)], ids=name_of)
def test_the_examples_run(page, certs, request, monkeypatch, tmp_path):
    script = script_of(page)
    for address, (fixture, template) in STAND_INS.items():
        if address in script:
            script = script.replace(address, template.format(request.getfixturevalue(fixture)))
    monkeypatch.setenv("SSL_CERT_FILE", str(certs.ca))
    monkeypatch.setenv("REQUESTS_CA_BUNDLE", str(certs.ca))
    if "SENTRY_DSN" in script:
        url = request.getfixturevalue("nginx").url
        monkeypatch.setenv("SENTRY_DSN", f"{url.replace('//', '//key@')}/1")
    monkeypatch.chdir(tmp_path)
    run_python(script)


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", page.read_text("utf-8"), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=name_of)
def test_the_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)", page.read_text("utf-8")):
        target = page.parent / path if path else page
        assert target.exists()
        assert not anchor or anchor in anchors_of(target)


def test_the_index_lists_every_page():
    index = ROOT / "docs" / "README.md"
    listed = {index.parent / path for path in re.findall(r"\]\(([^)]+)", index.read_text("utf-8"))}
    assert listed == set(index.parent.rglob("*.md")) - {index}
