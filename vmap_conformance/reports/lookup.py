"""Decides what a question to `vmap-conformance lookup` is about, and answers pasted errors."""

import re
from collections.abc import Iterator, Sequence
from functools import cached_property

from vmap_conformance.errors import UsageError
from vmap_conformance.knowledge import glossary
from vmap_conformance.knowledge.affected_targets import AffectedTargets, affected_targets
from vmap_conformance.knowledge.findings import Finding
from vmap_conformance.knowledge.known_issues import KnownIssues, known_issues_of
from vmap_conformance.knowledge.name_keys import MESSAGE, QUALIFIED_OP, key_of
from vmap_conformance.knowledge.name_search import Meaning, NameSearch
from vmap_conformance.knowledge.names import index_for
from vmap_conformance.knowledge.pitfalls import PITFALLS, Pitfall
from vmap_conformance.knowledge.refusals import REFUSALS, Refusal
from vmap_conformance.knowledge.tracebacks import (
    read_pasted,
    shows_no_transform,
    without_earlier_output,
)
from vmap_conformance.reports import finding_text
from vmap_conformance.reports.op_answer import HOW_TO_CHECK, OpAnswer
from vmap_conformance.reports.setting import Setting
from vmap_conformance.results.result import Grid
from vmap_conformance.results.store import Store
from vmap_conformance.results.target import Target
from vmap_conformance.text import listed

_MAX_TEXT = 40_000  # characters, taken from the end, where a traceback has its error
_COLOUR = re.compile(r"\x1b\[[\d;]*m")
_FALLBACK = re.compile("implemented the (nested )?batching rule|hit the vmap fallback", re.I)
_ASSERT = re.compile(r"INTERNAL ASSERT FAILED at \S*(functorch|Vmap|Batch)")
_IS_AN_ERROR = re.compile(r"[\w)]: |Traceback|^\S+( \S+){4}")
_CODE = re.compile(r"(return |[\w., ]+= *)?[\w.]+(\((?!.*\): ).*\)|\[.*\]( *=.*)?)")
# For these refusals, the record says under which other checks the op meets them.
_OF_ONE_OP = [r for r in REFUSALS if r.id in ("no-rule", "no-forward-ad", "no-derivative")]
_NEXT_STEP = f"See whether a plain loop raises it too. {HOW_TO_CHECK}"


class Lookup:
    def __init__(self, store: Store, setting: Setting, shows_all: bool = False) -> None:
        if not store.targets():
            raise UsageError(f"{store.folder} holds no expect file")
        self._store, self._setting, self._shows_all = store, setting, shows_all
        self._index = index_for(store.own_ops)
        self._known = known_issues_of(store)

    @cached_property
    def _grids(self) -> dict[Target, Grid]:
        return self._store.grids(self._store.targets())

    @cached_property
    def _search(self) -> NameSearch:
        return NameSearch(self._index, sorted(set(self._index.ops).union(*self._grids.values())))

    def answer(self, question: str) -> list[str]:
        pasted = _COLOUR.sub("", question[-_MAX_TEXT:]).replace("\r\n", "\n")
        pasted = without_earlier_output(pasted)
        text = " ".join(pasted.split())
        is_error = bool(_IS_AN_ERROR.search(text)) and not _CODE.fullmatch(text)
        parts = [] if is_error else list(self._about_name(text))
        if not parts and (is_error or re.match(MESSAGE, text) or self._known.quoted_in(text)[0]):
            parts = list(self._about_message(pasted, text))
        if not any(parts):
            raise self._unknown(text, is_error)
        return [line for part in parts if part for line in ("", *part)][1:]

    def _unknown(self, text: str, is_error: bool) -> UsageError:
        overloads = re.findall(QUALIFIED_OP, text, re.IGNORECASE)
        foreign = [name for name in overloads if not name.lower().startswith("aten::")]
        if foreign and self._store.own_ops is False:
            return UsageError(f"{foreign[0]} is not one of torch's own ops. {HOW_TO_CHECK}")
        if overloads or (len(text.split()) <= 3 and not is_error):
            unknown = self._search.unknown("name", overloads[0] if overloads else text)
            stop = "" if str(unknown).endswith("?") else "."
            return UsageError(f"{unknown}{stop} {HOW_TO_CHECK}")
        return UsageError(f"this text names no op of torch, and no known error. {_NEXT_STEP}")

    def _about_name(self, name: str) -> Iterator[list[str]]:
        topics = [each.advice for each in PITFALLS if each.is_named(name) or name == each.id]
        if finding := self._known.findings.get(name.lower()):
            where = self._where([finding]).get(finding.id)
            yield [*finding_text.in_full(finding, where, self._known.script(finding))]
        elif (meaning := self._search.meaning(name)) and (meaning.ops or not topics):
            yield [*self._op(meaning).in_full(self._shows_all)]
            topics = [] if meaning.name.startswith("nn.") else topics  # it has said them
        else:
            topics += glossary.about_word(name)
        if topics:
            yield topics

    def _op(self, meaning: Meaning) -> OpAnswer:
        is_overload = meaning.overloads or meaning.name.startswith("torch.ops.")
        if is_overload and not self._is_recorded(meaning.ops):
            # The op that is named after an overload may be newer than the reader's release.
            overloads = meaning.overloads or (*self._search.overloads_named(meaning.name),)
            if self._is_recorded(reaching := self._search.reaching(overloads)):
                meaning = Meaning(key_of(meaning.name), (*reaching,), overloads, is_indirect=True)
        return OpAnswer(meaning, self._setting, self._grids, self._known, self._index)

    def _is_recorded(self, ops: Sequence[str]) -> bool:
        return any(op in self._grids[t] for t in self._setting.nearest(self._grids) for op in ops)

    def _where(self, findings: Sequence[Finding]) -> dict[str, AffectedTargets]:
        matches = [match for finding in findings for match in finding.matches]
        recorded = set[str]().union(*self._grids.values())
        ops = [op for op in recorded if any(m.has_op(op) for m in matches)]
        found = affected_targets(KnownIssues(findings), self._grids, ops)
        nearest = self._setting.nearest(self._grids)
        if not nearest:
            return found
        target = min(nearest, key=lambda t: t.stock != Target(t.torch))
        return {id: where.on(target) for id, where in found.items()}

    def _about_message(self, pasted: str, text: str) -> Iterator[list[str]]:
        """Never a verdict on an op: the reader's call has failed, whatever the sweep's did."""
        obstacle, findings = self._known.quoted_in(text)
        is_fallback = bool(_FALLBACK.search(text))
        if (obstacle or findings) and shows_no_transform(text):
            yield [glossary.NO_TRANSFORM]
        if obstacle:
            yield ["torch refuses this. " * isinstance(obstacle, Refusal) + obstacle.advice]
        if isinstance(obstacle, Pitfall) and obstacle.is_traced_in(text):
            return
        if is_fallback:
            yield [glossary.FALLBACK_WARNING]
        message, calls = read_pasted(pasted)
        named = self._search.meanings_in(message)
        called = [each for each in map(self._search.meaning, calls) if each and each.ops]
        is_certain = bool(called) or any(p.is_named(call) for p in PITFALLS for call in calls)
        refusal = next((each.id for each in _OF_ONE_OP if each.is_quoted_in(text)), None)
        findings = _of_these_ops(findings, named + called, is_certain)
        if findings:
            where = self._where(findings)
            lines = (line for f in findings for line in finding_text.in_brief(f, where.get(f.id)))
            title = "also come from these faults of torch" if obstacle else "come from"
            yield [f"If a plain loop works, this message can {title}:", *lines]
        elif is_fallback or refusal:
            yield from ([*self._op(meaning).for_a_message(refusal)] for meaning in named)
        elif not obstacle and _ASSERT.search(text):
            yield [f"This is a bug of the transforms that is not on record. {_NEXT_STEP}"]
        elif not obstacle and (meanings := named or called):
            names = listed([meaning.name for meaning in meanings])
            alone = "Look the name up alone for all that is on record."
            yield [f"{names}: no known fault raises this message. {alone} {_NEXT_STEP}"]
            yield from ([*self._op(meaning).known_errors()] for meaning in meanings)


def _of_these_ops(
    findings: list[Finding], meanings: Sequence[Meaning], is_certain: bool
) -> list[Finding]:
    """A message may only happen to name an op, but the innermost frame is where it was raised."""
    ops = {op for meaning in meanings for op in meaning.ops}
    own = [f for f in findings if any(match.has_op(op) for match in f.matches for op in ops)]
    return own if own or is_certain else findings
