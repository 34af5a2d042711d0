"""The answers of `vmap-conformance lookup`."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import groupby

from vmap_conformance.errors import UsageError
from vmap_conformance.knowledge import glossary
from vmap_conformance.knowledge.affected_targets import AffectedTargets, affected_targets
from vmap_conformance.knowledge.findings import Finding
from vmap_conformance.knowledge.known_issues import KnownIssues, known_issues, known_issues_of
from vmap_conformance.knowledge.name_keys import MESSAGE, QUALIFIED_OP
from vmap_conformance.knowledge.name_search import Meaning, NameSearch
from vmap_conformance.knowledge.names import SUPPORT, index_for
from vmap_conformance.reports import finding_text
from vmap_conformance.reports.safety import EVERYDAY_CHECKS, OpResults, Safety
from vmap_conformance.results.check_names import in_order
from vmap_conformance.results.result import Status
from vmap_conformance.results.store import Store
from vmap_conformance.results.target import Target
from vmap_conformance.text import listed, plural

_MAX_TEXT = 20_000  # characters, taken from the end, where a traceback has its error
_MAX_INDIRECT_OPS = 8  # if more ops reach an overload, their faults say nothing about it
_MAX_CORNERS = 3
_COLOUR = re.compile(r"\x1b\[[\d;]*m")
_FALLBACK = "not yet implemented the batching rule"
_HOW_TO_CHECK = "To test your own call, use `vmap_conformance.check(fn, example_args)`."
_BRIEFLY = {
    Safety.WRONG: "can be wrong",
    Safety.RAISES: "can raise",
    Safety.DTYPE: "can change the dtype",
    Safety.REFUSED: "can be refused",
    Safety.SAFE: "safe",
    Safety.UNTESTED: "untested",
    Safety.NOT_RECORDED: "not recorded",
}


def _subject(meaning: Meaning) -> str:
    """What the verdict is about. The faults of ops that reach an overload may lie elsewhere."""
    if meaning.is_indirect:
        return f"Ops that reach {meaning.name}"
    return meaning.name if any(map(str.isalpha, meaning.name)) else f"The operator {meaning.name}"


class Lookup:
    def __init__(self, store: Store, release: str | None, shows_all: bool = False) -> None:
        """The answers are for the recorded release that is nearest to `release`."""
        self._index = index_for(store.own_ops)
        target = store.nearest(Target(release or self._index.torch))
        if target is None:
            raise UsageError(f"{store.folder} holds no expect file for float64 on CPU")
        self._target, self._with_rules = target.stock, replace(target, rules=True)
        self._store = store
        # Reading the files of other dtypes would take as long again.
        targets = [t for t in store.targets() if shows_all or t.stock == Target(t.torch)]
        self._grids = store.grids([t for t in targets if t.device == target.device])
        self._known = known_issues_of(store)
        ops = set(self._index.ops).union(*self._grids.values())
        self._search = NameSearch(self._index, sorted(ops))
        self._shows_all = shows_all

    @property
    def release(self) -> str:
        return self._target.torch

    def _affected_by(self, some: Sequence[Finding]) -> dict[str, AffectedTargets]:
        known = KnownIssues(some)
        found = affected_targets(known, self._grids)
        if len(found) == len(some):
            return found
        others = [target for target in self._store.targets() if target not in self._grids]
        return affected_targets(known, self._grids | self._store.grids(others))

    def answer(self, question: str) -> list[str]:
        text = " ".join(_COLOUR.sub("", question[-_MAX_TEXT:]).split())
        if finding := self._known.findings.get(text.lower()):
            where = self._affected_by([finding]).get(finding.id)
            return list(finding_text.in_full(finding, where, self._known.script(finding)))
        parts = list(self._about_message(text)) if re.match(MESSAGE, text) else []
        if not parts and (meaning := self._search.meaning(text)):
            parts = [list(self._about(meaning))]
        if not parts and (meanings := glossary.about_word(text)):
            parts = [meanings]
        if not parts:
            raise self._unknown(text)
        return [line for part in parts for line in ("", *part)][1:]

    def _unknown(self, text: str) -> UsageError:
        overloads = re.findall(QUALIFIED_OP, text, re.IGNORECASE)
        foreign = [name for name in overloads if not name.lower().startswith("aten::")]
        if foreign and self._store.own_ops is False:
            return UsageError(f"{foreign[0]} is not one of torch's own ops. {_HOW_TO_CHECK}")
        if overloads or len(text.split()) <= 3:
            unknown = self._search.unknown("name", overloads[0] if overloads else text)
            stop = "" if str(unknown).endswith("?") else "."
            return UsageError(f"{unknown}{stop} {_HOW_TO_CHECK}")
        return UsageError(
            "this text names no op of torch, and is no message that a finding raises; "
            "give the name of the op that the traceback ends in"
        )

    def _about_message(self, text: str) -> Iterator[list[str]]:
        refusal, raising = self._known.quoted_in(text)
        meanings = self._search.meanings_in(text)
        ops = {op for meaning in meanings for op in meaning.ops}
        lines = [f"torch refuses this. {refusal.explanation}"] if refusal else []
        lines += [glossary.FALLBACK_WARNING] * (_FALLBACK in text.lower())
        if raising:
            found = self._affected_by(raising)
            own = [f for f in raising if f.id in found and ops.intersection(found[f.id].ops)]
            # Such a message may come from another op than one that the text happens to name.
            meanings = meanings if own or "::" in text else []
            lines.append("If a plain loop works, this message can come from:")
            for finding in own or raising:
                lines += finding_text.in_brief(finding, found.get(finding.id))
        if lines:
            yield lines
        yield from (list(self._about(meaning)) for meaning in meanings)

    def _about(self, meaning: Meaning) -> Iterator[str]:
        yield from self._support(meaning)
        name, ops = meaning.name, meaning.ops
        if not ops:
            yield f"{name}: no op of the sweep calls it, so nothing is known. {_HOW_TO_CHECK}"
        elif meaning.is_indirect and len(ops) > _MAX_INDIRECT_OPS:
            yield f"{name} is reached by {plural(len(ops), 'op')}: {listed(ops, 6)}."
            yield "Look one of them up, or run them all with `vmap-conformance run --reaching`."
        else:
            results = OpResults(ops, self._grids, self._known)
            yield self._headline(_subject(meaning), results)
            yield from self._faults(results)
            yield from self._limits(results)
            yield f"In {' In '.join(self._releases(results))}"
            yield f"{'Reached by' if meaning.is_indirect else 'Tested as'}: {listed(ops, 6)}."

    def _support(self, meaning: Meaning) -> Iterator[str]:
        support = self._index.support
        # The rules of `item` and `nonzero` are there only to raise a clear error.
        is_refused = OpResults(meaning.ops, self._grids, self._known).is_refused(self._target)
        for kind, text in SUPPORT.items():
            if names := [name for name in meaning.overloads if support.get(name) == kind]:
                subject = "Each of " * (len(names) > 1) + listed(names, 4)
                doubt = ", which may only refuse the call" * (kind == "rule" and is_refused)
                yield f"{subject}: in torch {self._index.torch}, {text}{doubt}."

    def _headline(self, name: str, results: OpResults) -> str:
        safety, with_rules = results.safety(self._target), results.safety(self._with_rules)
        line = f"{name}: ordinary use {safety} in torch {self._target.torch}"
        if safety in (Safety.WRONG, Safety.RAISES, Safety.DTYPE, Safety.REFUSED):
            checks = results.checks_by_safety(self._target)
            line += f", under {listed(checks[safety], 5)}"
            # The worst may be under a rare check, and must not hide how the usual ones fare.
            for other in (Safety.RAISES, Safety.DTYPE, Safety.REFUSED, Safety.SAFE):
                usual = [check for check in EVERYDAY_CHECKS if check in checks[other]]
                if usual and other is not safety:
                    line += f". It {other} under {listed(usual)}"
        if with_rules not in (safety, Safety.NOT_RECORDED):
            line += f". With batch_rules it {with_rules}"
        return f"{line}."

    def _faults(self, results: OpResults) -> Iterator[str]:
        here = results.causes(self._target)
        ordinary = [finding for finding in here if finding.ordinary]
        for finding in ordinary:
            yield from finding_text.in_brief(finding, results.affected[finding.id])
        for op, check, verdict in results.unexplained(self._target):
            yield f"  - {op} under {check}: {verdict}, of unknown cause."
        others = [self._known.findings[id] for id in results.affected]
        yield from self._list("Corner cases:", [f for f in here if not f.ordinary], results)
        yield from self._list("Elsewhere:", [f for f in others if f not in here], results)

    def _list(self, title: str, findings: Sequence[Finding], results: OpResults) -> Iterator[str]:
        shown = findings if self._shows_all else findings[:_MAX_CORNERS]
        yield from [title] * bool(shown)
        for finding in shown:
            yield from finding_text.in_brief(finding, results.affected[finding.id])
        if left := len(findings) - len(shown):
            yield f"  and {left} more, which --all shows."

    def _limits(self, results: OpResults) -> Iterator[str]:
        def reasons(status: Status) -> tuple[dict[str, list[str]], list[str]]:
            """Stock torch's reason codes with their checks, and the codes that the rules remove."""
            stock = results.checks_by_reason(self._target, status)
            left = results.checks_by_reason(self._with_rules, status)
            has_rules = self._with_rules in self._grids
            return stock, [code for code in stock if has_rules and code not in left]

        refused, lifted = reasons(Status.UNSUPPORTED)
        if results.is_random(self._target):
            yield 'Where it draws random numbers, vmap needs `randomness="different"` or `"same"`.'
            if "vmap" not in refused.get("randomness", ["vmap"]):
                del refused["randomness"]  # only `hessian`, which takes no such argument
        for code, checks in refused.items():
            rules = " batch_rules lifts this." * (code in lifted)
            issue = known_issues().by_id.get(code)
            why = issue.explanation if issue else code
            yield f"Some or all calls are refused under {listed(checks, 4)}. {why}{rules}"
        slow, sped_up = reasons(Status.FALLBACK)
        if slow:
            which = "that" if len(sped_up) == len(slow) else listed(sped_up, 3)
            rules = f" batch_rules vectorises {which}." * bool(sped_up)
            under = listed(in_order({check for checks in slow.values() for check in checks}), 3)
            yield f"Slow under {under}: vmap loops over {listed(list(slow), 3)}.{rules}"
        if results.safety(self._target) is Safety.UNTESTED:
            gaps = listed(list(reasons(Status.UNTESTED)[0]), 3)
            yield f"Nothing was compared ({gaps}). {_HOW_TO_CHECK}"
        notes = (note for op in results.ops for note in self._known.notes.on_op(op).values())
        yield from (f"Note: {note}" for note in dict.fromkeys(notes))

    def _releases(self, results: OpResults) -> Iterator[str]:
        def state(target: Target) -> str:
            stock, with_rules = (results.safety(replace(target, rules=on)) for on in (False, True))
            text = f": {_BRIEFLY[stock]}"
            if with_rules is Safety.NOT_RECORDED:
                return text
            return (
                f"{text}, with batch_rules {'too' if with_rules is stock else _BRIEFLY[with_rules]}"
            )

        targets = [t for t in self._grids if replace(t, torch=self._target.torch) == self._target]
        for text, alike in groupby(targets, state):
            yield f"{listed([target.torch for target in alike])}{text}."
