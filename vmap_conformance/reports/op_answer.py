"""What `lookup` says of an op, a module or an overload, for the reader's setting."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import groupby

from vmap_conformance.knowledge.findings import Finding
from vmap_conformance.knowledge.known_issues import KnownIssues
from vmap_conformance.knowledge.name_search import Meaning
from vmap_conformance.knowledge.names import SUPPORT, NameIndex
from vmap_conformance.reports import finding_text
from vmap_conformance.reports.safety import EVERYDAY_CHECKS, OpResults, Safety
from vmap_conformance.reports.setting import Setting, dtypes_and_devices
from vmap_conformance.results.check_names import in_order
from vmap_conformance.results.result import Grid, Status
from vmap_conformance.results.target import Target
from vmap_conformance.text import listed, plural

HOW_TO_CHECK = "To test your own call, use `vmap_conformance.check(fn, example_args)`."
_MAX_INDIRECT_OPS = 8  # if more ops reach an overload, their faults say nothing about it
_MAX_CORNERS = 3
_TRAINING_DTYPES = ("float64", "float32", "bfloat16", "float16")
_TROUBLES = (Safety.WRONG, Safety.RAISES, Safety.DTYPE, Safety.REFUSED)
_BRIEFLY = {
    Safety.WRONG: "can be wrong",
    Safety.RAISES: "can raise",
    Safety.DTYPE: "can change the dtype",
    Safety.REFUSED: "can be refused",
    Safety.SAFE: "safe",
    Safety.UNTESTED: "untested",
}


class OpAnswer:
    def __init__(
        self,
        meaning: Meaning,
        setting: Setting,
        grids: Mapping[Target, Grid],
        known: KnownIssues,
        index: NameIndex,
    ) -> None:
        self._meaning, self._setting, self._known, self._index = meaning, setting, known, index
        self._results = OpResults(meaning.ops, grids, known, meaning.name)
        self._recorded = [t for t, grid in grids.items() if not grid.keys().isdisjoint(meaning.ops)]
        self._targets = setting.nearest(self._recorded)
        self._with_rules = [] if setting.rules else self._ruled(self._targets)

    def in_full(self, shows_all: bool) -> Iterator[str]:
        """The verdict, and all that lies behind it."""
        yield from self._scope()
        if self._has_results:
            yield self._headline()
            yield from (each.advice for each in self._results.pitfalls_with(self._setting.rules))
            yield from self._faults(None if shows_all else _MAX_CORNERS)
            yield from self._limits()
            yield from self._releases()
            yield from self._gaps()
            yield self._basis()

    def for_a_message(self, refusal: str | None) -> Iterator[str]:
        """Where else the op is refused alike, or is slow. The reader's trouble needs no verdict."""
        yield from self._scope()
        if self._has_results:
            yield from self._refusals(refusal) if refusal else self._slowness()
            if refusal == "no-forward-ad":
                yield from self._in_reverse_mode()
            # A workaround, such as `jacrev` for `jacfwd`, must not lead into one of these unawares.
            silent = [f for f in self._causes if f.ordinary and f.kind != "error"]
            yield from self._list("It can also be silently wrong:", silent, None)
            yield self._basis()

    def known_errors(self) -> Iterator[str]:
        """The findings by which the op raises, where no message is on record to rule them out."""
        loud = [f for f in self._causes if f.kind == "error" and not f.errors]
        return self._list(f"{self._meaning.name} is known to raise in these cases:", loud, None)

    @property
    def _is_too_common(self) -> bool:
        return self._meaning.is_indirect and len(self._meaning.ops) > _MAX_INDIRECT_OPS

    @property
    def _has_results(self) -> bool:
        return bool(self._targets) and not self._is_too_common

    def _ruled(self, targets: Sequence[Target]) -> list[Target]:
        return [t for t in self._recorded if t.rules and t.stock in targets]

    def _scope(self) -> Iterator[str]:
        """What vmap has for an overload, and why there is no answer for the setting, if not."""
        name, ops, setting = self._meaning.name, self._meaning.ops, self._setting
        yield from self._support()
        if not ops:
            yield (
                f"{name} is untested: no op of the sweep calls it on the CPU in float64, so "
                f"nothing is known. {HOW_TO_CHECK}"
            )
        elif self._is_too_common:
            yield f"{name} is reached by {plural(len(ops), 'op')}: {listed(ops, 6)}."
            yield "Look one of them up, or run them all with `vmap-conformance run --reaching`."
        elif not self._targets or setting.release not in (None, self._targets[0].torch):
            command = setting.command_to_record(ops)
            yield f"{name} is not recorded {setting}. To record it there, run `{command}`."
            if self._targets:
                yield f"The nearest release that has it is {self._targets[0].torch}:"
            elif self._recorded:
                yield f"The record has it only for {dtypes_and_devices(self._recorded)}."

    def _support(self) -> Iterator[str]:
        # The rules of `item` and `nonzero` are there only to raise a clear error.
        is_refused = self._results.is_refused(*self._targets)
        index, setting = self._index, self._setting
        is_the_readers = setting.release in (None, index.torch) and not setting.rules
        aside = "" if is_the_readers else f" That may differ {replace(setting, dtype=None)}."
        for kind, text in SUPPORT.items():
            if names := [n for n in self._meaning.overloads if index.support.get(n) == kind]:
                subject = "Each of " * (len(names) > 1) + listed(names, 4)
                doubt = ", which may only refuse the call" * (kind == "rule" and is_refused)
                then = self._fallback_on_record(names) if aside and kind == "fallback" else ""
                yield f"{subject}: in stock torch {index.torch}, {text}{doubt}.{then or aside}"

    def _fallback_on_record(self, overloads: Sequence[str]) -> str:
        def loops(targets: Sequence[Target]) -> bool:
            slow = self._results.checks_by_reason(targets, Status.FALLBACK)
            return not slow.keys().isdisjoint(overloads)

        if not (self._targets and loops(self._recorded)):
            return ""
        there = replace(self._setting, release=self._targets[0].torch)
        return f" The sweep meets {'that' if loops(self._targets) else 'no such'} loop {there}."

    def _by_safety(self, targets: Sequence[Target]) -> dict[Safety, list[Target]]:
        """Worst first."""
        found = {target: self._results.safety(target) for target in targets}
        groups = {safety: [t for t in targets if found[t] is safety] for safety in Safety}
        return {safety: its for safety, its in groups.items() if its}

    def _headline(self) -> str:
        (worst, targets), *others = self._by_safety(self._targets).items()
        there = Setting(targets[0].torch, rules=self._setting.rules)
        line = f"{self._subject}: ordinary use {worst} {there} for {self._extent(worst, targets)}."
        line += "".join(f" It {safety} for {self._extent(safety, its)}." for safety, its in others)
        if worst in _TROUBLES:
            # The worst may be under a rare check, and must not hide how the usual ones fare.
            checks = self._results.checks_by_safety(*self._targets)
            for other in (*_TROUBLES, Safety.SAFE):
                usual = [check for check in EVERYDAY_CHECKS if check in checks[other]]
                if usual and other is not worst:
                    line += f" It {other} under {listed(usual)}."
        safety = self._results.safety
        changed = [t for t in self._with_rules if safety(t) is not safety(t.stock)]
        for after, its in self._by_safety(changed).items():
            line += f" With batch_rules it {after} for {self._extent(after, its)}."
        return line

    @property
    def _subject(self) -> str:
        """What the verdict is about. The faults of ops that reach an overload may lie elsewhere."""
        name = self._meaning.name
        if self._meaning.is_indirect:
            return f"Ops that reach {name}"
        return name if any(map(str.isalpha, name)) else f"The operator {name}"

    def _extent(self, safety: Safety, targets: Sequence[Target]) -> str:
        where, checks = dtypes_and_devices(targets), self._results.checks_by_safety(*targets)
        if safety in _TROUBLES:
            return f"{where}, under {listed(checks[safety], 5)}"
        recorded = {check for each in checks.values() for check in each}
        if safety is Safety.SAFE and not recorded.issuperset(EVERYDAY_CHECKS):
            return f"{where}, but it is recorded only under {listed(in_order(recorded), 5)}"
        return where

    @property
    def _causes(self) -> dict[Finding, Target]:
        """Each with the first of the targets that has it."""
        found: dict[Finding, Target] = {}
        for target in sorted(self._targets, key=lambda t: t.stock != Target(t.torch)):
            for finding in self._results.causes(target):
                found.setdefault(finding, target)
        return found

    def _faults(self, at_most: int | None) -> Iterator[str]:
        here = self._causes
        yield from self._list("", [finding for finding in here if finding.ordinary], None)
        unexplained: dict[str, list[Target]] = {}
        for target in self._targets:
            for op, check, verdict in self._results.unexplained(target):
                unexplained.setdefault(f"{op} under {check}: {verdict}", []).append(target)
        for what, targets in unexplained.items():
            yield f"  - {what}, of unknown cause, for {dtypes_and_devices(targets)}."
        others = [self._known.findings[id] for id in self._results.affected]
        yield from self._list("Corner cases:", [f for f in here if not f.ordinary], at_most)
        yield from self._list("Elsewhere:", [f for f in others if f not in here], at_most)

    def _list(self, title: str, findings: Sequence[Finding], at_most: int | None) -> Iterator[str]:
        shown, here = findings[:at_most], self._causes
        yield from [title] * bool(title and shown)
        for finding in shown:
            where = self._results.affected[finding.id]
            yield from finding_text.in_brief(finding, where.on(here.get(finding, self._targets[0])))
        if left := len(findings) - len(shown):
            yield f"  and {left} more, which --all shows."

    def _reasons(self, status: Status) -> tuple[dict[str, list[str]], list[str]]:
        """The reason codes with their checks, and the codes that the rules remove."""
        by_reason = self._results.checks_by_reason
        tried = by_reason([target.stock for target in self._with_rules], status)
        left = by_reason(self._with_rules, status)
        return by_reason(self._targets, status), [code for code in tried if code not in left]

    def _only_for(self, status: Status, codes: Iterable[str]) -> str:
        """Such as `, for bfloat16 on cpu`, unless all the targets that ran have such a result."""
        results = self._results
        ran = [t for t in self._targets if results.safety(t) is not Safety.UNTESTED]
        its = [t for t in ran if results.checks_by_reason([t], status).keys() & codes]
        return f", for {dtypes_and_devices(its)}" if its and its != ran else ""

    def _limits(self) -> Iterator[str]:
        if self._results.is_random(*self._targets):
            yield 'Where it draws random numbers, vmap needs `randomness="different"` or `"same"`.'
        yield from self._refusals()
        yield from self._slowness()
        if list(self._by_safety(self._targets)) == [Safety.UNTESTED]:
            codes = self._reasons(Status.UNTESTED)[0] | self._reasons(Status.UNSUPPORTED)[0]
            yield f"It is untested: nothing was compared ({listed(list(codes), 3)}). {HOW_TO_CHECK}"
        notes = (note for op in self._meaning.ops for note in self._known.notes.on_op(op).values())
        yield from (f"Note: {note}" for note in dict.fromkeys(notes))

    def _refusals(self, explained: str | None = None) -> Iterator[str]:
        """All of them, or only the one whose reason the reader has already been told."""
        results = self._results
        refused, lifted = self._reasons(Status.UNSUPPORTED)
        if results.is_random(*self._targets) and "vmap" not in refused.get("randomness", ["vmap"]):
            del refused["randomness"]  # only `hessian`, which takes no such argument
        for code in (code for code in refused if explained in (None, code)):
            only = self._only_for(Status.UNSUPPORTED, [code])
            issue = self._known.by_id.get(code)
            why = "" if explained else f" {issue.explanation if issue else code}"
            rules = " batch_rules lifts this." * (code in lifted)
            under = listed(refused[code], 4)
            yield f"Some or all calls are refused under {under}{only}.{why}{rules}"

    def _in_reverse_mode(self) -> Iterator[str]:
        """The usual way around a missing forward formula, which may fail in its turn."""
        verdicts = self._results.verdicts(*self._targets)
        failing = in_order(
            check
            for _, check, verdict in verdicts
            if check in ("jacrev", "jacrev_jacrev")
            and (verdict.status.is_fault or verdict.status is Status.UNSUPPORTED)
        )
        if failing:
            yield f"Reverse mode is no sure way out: it is wrong or raises under {listed(failing)}."

    def _slowness(self) -> Iterator[str]:
        slow, sped_up = self._reasons(Status.FALLBACK)
        if slow:
            which = "that" if len(sped_up) == len(slow) else listed(sped_up, 3)
            rules = f" batch_rules vectorises {which}." * bool(sped_up)
            under = listed(in_order({check for checks in slow.values() for check in checks}), 3)
            only = self._only_for(Status.FALLBACK, slow)
            yield f"Slow under {under}{only}: vmap loops over {listed(list(slow), 3)}.{rules}"

    def _releases(self) -> Iterator[str]:
        def state(targets: Sequence[Target]) -> str:
            groups = self._by_safety(targets).items()
            return "; ".join(f"{_BRIEFLY[s]} for {dtypes_and_devices(its)}" for s, its in groups)

        def text(release: str) -> str:
            its = [t for t in covered if t.torch == release]
            stock, ruled = state(its), state(self._ruled(its))
            with_rules = "the same" if ruled == stock else ruled
            return f"{stock}." + f" With batch_rules: {with_rules}." * bool(ruled)

        covered = list(filter(self._setting.covers, self._recorded))
        others = dict.fromkeys(t.torch for t in covered if t not in self._targets)
        for words, alike in groupby(others, text):
            yield f"In {listed(list(alike))}: {words}"

    def _gaps(self) -> Iterator[str]:
        """What a reader who named no dtype or device might take the verdict to cover."""
        setting, has = self._setting, {target.dtype for target in self._targets}
        gaps = [dtype for dtype in _TRAINING_DTYPES if not setting.dtype and dtype not in has]
        gaps += ["other devices"] * (not setting.device)
        if gaps:
            yield (
                f"Not recorded in torch {self._targets[0].torch}: {listed(gaps)}. "
                "`vmap-conformance update` records them, with --dtype and --device."
            )

    def _basis(self) -> str:
        how = "Reached by" if self._meaning.is_indirect else "Tested as"
        name = self._meaning.name
        is_module = name.startswith("nn.") and name not in self._index.ops
        aside = f" The module's own Python code is not swept. {HOW_TO_CHECK}" * is_module
        return f"{how}: {listed(self._meaning.ops, 6)}.{aside}"
