"""Whose a fault is: that of the user's own rule or derivative, or torch's."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from vmap_conformance.checks.case import Case
from vmap_conformance.checks.stack import Stack
from vmap_conformance.diagnose.culprit import Culprit, calls_in, context_of
from vmap_conformance.diagnose.explanation import rules_of
from vmap_conformance.diagnose.location import Place
from vmap_conformance.diagnose.remedy import known_causes
from vmap_conformance.diagnose.single_call import IsolatedCall, faulty_calls
from vmap_conformance.judge.ruling import Ruling
from vmap_conformance.knowledge.known_issues import LIMITATIONS, known_issues
from vmap_conformance.results.result import Status
from vmap_conformance.runner.evaluator import Evaluator

UNRECORDED = "unrecorded:"  # before an op's name, it stands for a finding that nobody has written
_NESTED_JVP = "function-jvp-not-differentiated"


class Cause(NamedTuple):
    is_torchs: bool = False
    findings: tuple[str, ...] = ()  # their ids, if it is torch's

    @property
    def is_of_torch_func(self) -> bool:
        """Rather than of one op's rule or formula."""
        return not {*LIMITATIONS, _NESTED_JVP}.isdisjoint(self.findings)

    @property
    def advice(self) -> tuple[str, ...]:
        on_record = known_issues().findings
        return tuple(
            on_record[id].advice if id in on_record else f"No finding on record fits [{id}]."
            for id in self.findings
            if id in on_record or id.startswith(UNRECORDED)
        )


def uses_own_rules(check: str, case: Case) -> bool:
    """Whether the check runs a vmap rule, backward or jvp that the user wrote."""
    modes = Stack(tuple(check.split("_"))).modes
    needed = {"vmap": "vmap" in check or "jac" in check or "hessian" in check}
    needed |= {"backward": bool(modes), "jvp": "forward" in modes}
    return any(needed[name] for name in rules_of(case.sample))


def cause_of(
    evaluator: Evaluator, check: str, case: Case, ruling: Ruling, culprit: Culprit, thorough: bool
) -> Cause:
    """A fault of torch's may stand before one of the user's, so their calls are also tried alone.

    With `thorough`, so are torch's, so that accepting one finding does not hide another.
    """
    has_rules = uses_own_rules(check, case)
    checks = [check, *([culprit.isolated.check] if culprit.isolated else [])]
    causes = [_of_call(evaluator, checks, case, ruling, culprit.place, has_rules)]
    if causes[0].is_torchs and (has_rules or thorough):
        causes += [
            _of_call(each.evaluator, [each.check], each.case, each.ruling, each.call.place, True)
            for each in _other_faulty_calls(evaluator, check, case, ruling, thorough)
        ]
    if not all(cause.is_torchs for cause in causes):
        return Cause()
    return Cause(True, tuple(dict.fromkeys(id for cause in causes for id in cause.findings)))


def _other_faulty_calls(
    evaluator: Evaluator, check: str, case: Case, ruling: Ruling, of_torch_too: bool
) -> Iterator[IsolatedCall]:
    def counts(part: Ruling) -> bool:
        return part.status is Status.WRONG or part.status is ruling.status

    calls = calls_in(evaluator, check, case)
    calls = [call for call in calls if of_torch_too or not _is_torchs(call.place)]
    return faulty_calls(calls, context_of(evaluator, check, case), counts)


def _of_call(
    evaluator: Evaluator,
    checks: list[str],
    case: Case,
    ruling: Ruling,
    place: Place,
    has_rules: bool,
) -> Cause:
    if named := ruling.codes & LIMITATIONS:
        return Cause(True, tuple(sorted(named)))
    if has_rules and not _is_torchs(place):
        is_nested = ruling.status is Status.WRONG and _has_a_right_jvp(evaluator, checks[0], case)
        return Cause(True, (_NESTED_JVP,)) if is_nested else Cause()
    if checks[0] == "backward" and case.is_plain and ruling.status is Status.ERROR:
        return Cause()  # no transform is involved, so the function itself cannot be trained
    ids = tuple(finding.id for finding in known_causes(place, ruling, checks))
    if not ids and ruling.status is Status.WRONG:
        if not _is_torchs(place) and any(code.startswith("derivative") for code in ruling.codes):
            return Cause()  # plain autograd is wrong too, as after a hook, and at no op of torch's
        ids = (UNRECORDED + (place.op or evaluator.op.name),)
    return Cause(True, ids)


def _has_a_right_jvp(evaluator: Evaluator, check: str, case: Case) -> bool:
    """Only for forward mode over forward mode, where torch does not differentiate a `jvp`."""
    if Stack(tuple(check.split("_"))).modes.count("forward") < 2 or not case.wrt:
        return False
    with evaluator.trying("jvp") as try_case:
        ruling = try_case(replace(case, layouts=(), projected=True, shared_vectors=False))[1]
    return "jvp" in rules_of(case.sample) and not ruling.status.is_fault


def _is_torchs(place: Place) -> bool:
    return place.op.startswith(("torch.", "aten.")) and not place.op.endswith(".apply")
