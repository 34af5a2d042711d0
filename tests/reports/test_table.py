import csv
import json
from pathlib import Path

import pytest
from expecttest import assert_expected_inline

ROOT = Path(__file__).parents[2]
ALONE = ("--expected", "expected")  # without the shipped targets
FILES = {
    "torch-2.13/cpu-float64.txt": (
        "[__getitem__]\nwrong values: vmap\npass: grad\n[=a|<b>]\npass: vmap"
    ),
    "torch-2.13/cpu-float64-rules.txt": "[__getitem__]\npass: vmap",
    "torch-2.14/cpu-float64.txt": "[__getitem__]\npass: vmap\nerror: grad\n[new]\npass: vmap",
}


@pytest.fixture(autouse=True)
def expected(tmp_path):
    for name, text in FILES.items():
        path = tmp_path / "expected" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"format 1\n{text}\n")
    (tmp_path / "expected" / "notes.txt").write_text("[__getitem__]\nvmap: =1 | </script>*x*\n")


def test_markdown(cli):
    out = cli("table", *ALONE, "--target", "torch-2.13", "--checks", "vmap")[1]
    assert_expected_inline(
        out,
        r"""# Status of each op

Written by `vmap-conformance table`.

## Totals for torch-2.13/cpu-float64

| check | results | wrong | pass |
| --- | --- | --- | --- |
| vmap | 2 | 1/2 | 1/2 |
| all | 2 | 1/2 | 1/2 |

## Totals for torch-2.13/cpu-float64-rules

| check | results | pass |
| --- | --- | --- |
| vmap | 2 | 2/2 |
| all | 2 | 2/2 |

## Ops for torch-2.13/cpu-float64

Where `batch_rules` changes a status, the cell reads stock -> with the rules.

| op | vmap | reasons and notes |
| --- | --- | --- |
| =a\|\<b\> | pass |  |
| `__getitem__` | **wrong** -> pass | wrong values; =1 \| \</script\>\*x\* |
""",
    )


def test_diff(cli):
    status, out, _ = cli("diff", "torch-2.13", "torch-2.14")
    assert status == 1
    assert_expected_inline(
        out,
        """\
Regressions (1)
  __getitem__ grad: pass -> error
Fixes (1)
  __getitem__ vmap: wrong values -> pass
New (1)
  new vmap: pass
Removed (1)
  =a|<b> vmap: pass
""",
    )
    out = cli("diff", "torch-2.13", "torch-2.14", "--format", "markdown")[1]
    assert_expected_inline(
        out,
        r"""## torch-2.13 to torch-2.14

### Regressions (1)

| op | checks | before | after |
| --- | --- | --- | --- |
| `__getitem__` | grad | pass | error |

### Fixes (1)

| op | checks | before | after |
| --- | --- | --- | --- |
| `__getitem__` | vmap | wrong values | pass |

### New (1)

| op | checks | before | after |
| --- | --- | --- | --- |
| `new` | vmap |  | pass |

### Removed (1)

| op | checks | before | after |
| --- | --- | --- | --- |
| =a\|\<b\> | vmap | pass |  |
""",
    )
    assert cli("diff", "torch-2.13", "torch-2.13/cpu-float64-rules")[0] == 0


def test_csv_holds_no_formula(cli):
    rows = list(csv.DictReader(cli("table", *ALONE, "--format", "csv")[1].splitlines()))
    assert rows[0]["op"] == "'=a|<b>"
    assert rows[1]["note"] == "'=1 | </script>*x*"


@pytest.mark.parametrize("own_ops", [False, True])
def test_a_fault_of_torch_comes_with_its_finding(cli, tmp_path, own_ops):
    path = tmp_path / "one" / "torch-2.13" / "cpu-float64.txt"
    path.parent.mkdir(parents=True)
    path.write_text("format 1\n" + "ops own\n" * own_ops + "[fft.fft2]\nwrong values: vmap")
    (result,) = json.loads(cli("table", "--expected", "one", "--format", "json")[1])["results"]
    told = ("", "") if own_ops else ("empty-dim-list", "Only with `dim=()`.")
    assert (result["findings"], result["when"]) == told
    markdown = cli("table", "--expected", "one")[1]
    assert ("corner case `empty-dim-list`: Only with `dim=()`" in markdown) is not own_ops


def test_a_filter_on_status_keeps_the_denominators(cli):
    table = json.loads(cli("table", *ALONE, "--format", "json", "--status", "wrong")[1])
    assert [(row["op"], row["check"]) for row in table["results"]] == [("__getitem__", "vmap")]
    assert table["totals"]["torch-2.13/cpu-float64"]["vmap"] == {"wrong": 1, "pass": 1}


def test_a_marked_region_is_replaced(cli, tmp_path):
    start, end = "<!-- vmap-conformance:start -->", "<!-- vmap-conformance:end -->"
    doc = tmp_path / "doc.md"
    doc.write_bytes(f"before\r\n{start}\r\nold text\r\n{end}\r\nafter".encode())
    assert cli("table", "--into", doc)[0] == 0
    table = cli("table")[1].replace("\n", "\r\n")
    assert doc.read_bytes().decode() == f"before\r\n{start}\r\n{table}{end}\r\nafter"
    doc.write_text(f"{end}{start}")
    assert cli("table", "--into", doc)[0] == 2
    assert doc.read_text() == f"{end}{start}"


@pytest.mark.parametrize(("name", "form"), [("status.md", "markdown"), ("summary.svg", "svg")])
def test_the_committed_tables_are_current(cli, name, form):
    options = ("--format", form, "--target", "newest/cpu-float64*")
    table = cli("table", "--expected", ROOT / "expected", *options)[1]
    is_current = (ROOT / "docs" / name).read_text(encoding="utf-8") == table
    assert is_current, "run `tox -e docs`"


def test_newest_names_the_last_release(cli):
    named = cli("table", *ALONE, "--target", "torch-2.14")
    assert "torch-2.14/cpu-float64" in named[1]
    assert cli("table", *ALONE, "--target", "newest") == named
    assert cli("table", *ALONE, "--target", "newest/cpu-float64*") == named
