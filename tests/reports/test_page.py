"""What the status page holds. tests/slow/page tries it in a browser."""

import json
import re

from vmap_conformance.knowledge import glossary
from vmap_conformance.results.check_names import DEFAULT_CHECKS
from vmap_conformance.results.result import Status
from vmap_conformance.results.store import SHIPPED, Store


def page_of(cli, folder, results, notes=""):
    (folder / "torch-2.13").mkdir()
    (folder / "torch-2.13" / "cpu-float64.txt").write_text(f"format 1\n{results}\n")
    (folder / "notes.txt").write_text(notes)
    return cli("table", "--format", "html", "--expected", folder)[1]


def data_of(page):
    return json.loads(re.search(r'type="application/json">(.*?)</script>', page)[1])


def test_names_and_notes_are_only_data(cli, tmp_path):
    note = "</script>/*scripts*/ /*data*/"
    page = page_of(cli, tmp_path, "[=a|<b>]\nwrong: vmap", f"[=a|<b>]\nvmap: {note}")
    assert page.count("</script>") == 2
    assert "<b>" not in page
    assert data_of(page)["cells"] == [[0, note, []]]


def test_the_page_loads_nothing_and_writes_no_markup(cli, tmp_path):
    page = page_of(cli, tmp_path, "[sin]\npass: vmap")
    assert re.findall(r'(?:src|href)="[^"]*"|url\(|@import|innerHTML', page) == ['href="data:,"']


def test_a_library_shares_no_names_or_findings_with_torch(cli, tmp_path):
    data = data_of(page_of(cli, tmp_path, "ops own\n[index_fill]\nwrong values: vmap"))
    assert (data["findings"], data["overloads"], data["ops"][0]["spellings"]) == ([], [], [])


def test_every_check_and_status_is_explained():
    assert set(glossary.CHECKS) == set(DEFAULT_CHECKS)
    assert set(glossary.STATUSES) == set(Status)
    assert "`grad(vmap(hessian(f)))`" in glossary.about_check("grad_vmap_hessian")


def test_every_recorded_reason_is_explained():
    store = Store.for_reports(SHIPPED)
    grids = store.grids(store.targets()).values()
    verdicts = {verdict for grid in grids for row in grid.values() for verdict in row.values()}
    codes = {(status, code) for status, reason in verdicts for code in reason.split()}
    assert len(codes) > 30
    assert sorted(pair for pair in codes if not glossary.about_reason(*pair)) == []
