"""The judge, `lookup` and the page read one table."""

import pytest

from vmap_conformance.knowledge import glossary
from vmap_conformance.knowledge.known_issues import LIMITATIONS, known_issues, limitation_text
from vmap_conformance.knowledge.refusals import REFUSALS
from vmap_conformance.results.result import Status

KNOWN = known_issues()


def test_no_two_issues_share_an_id():
    assert len(KNOWN.by_id) == len(REFUSALS) + len(KNOWN.findings)


@pytest.mark.parametrize("code", sorted(LIMITATIONS))
def test_a_limitation_has_one_text_under_every_status(code):
    assert limitation_text(code).startswith("a limitation of PyTorch: ")
    texts = {glossary.about_reason(status, code) for status in Status}
    assert texts == {KNOWN.by_id[code].summary}


def test_a_raised_error_needs_its_start_and_a_pasted_one_does_not():
    refusal, phrase = KNOWN.by_id["data-dependent"], "some data-dependent control flow"
    assert refusal.is_message(f"vmap: It looks like you're using {phrase}")
    assert not refusal.is_message(f"my_op: {phrase}")
    assert KNOWN.quoted_in(f"... {phrase.upper()} ...") == (refusal, [])
