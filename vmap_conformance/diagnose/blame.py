"""The explanation of a result of `check`: where it arises, what to do, and the smallest repro."""

from collections.abc import Collection, Iterator
from dataclasses import replace
from functools import partial

from vmap_conformance.checks.case import Case
from vmap_conformance.diagnose.culprit import Culprit, find_culprit
from vmap_conformance.diagnose.explanation import Explanation, explain_case, telling_case
from vmap_conformance.diagnose.remedy import known_causes, known_remedies, tried_remedies, warm_up
from vmap_conformance.judge.ruling import Ruling
from vmap_conformance.results.result import Result
from vmap_conformance.runner.budget import work_of
from vmap_conformance.runner.evaluator import Evaluator
from vmap_conformance.runner.forked import last_answer
from vmap_conformance.runner.tally import Tally
from vmap_conformance.samples.effort import SMALL_WORK

_READABLE = 10_000  # elements in a repro


def explain_with_blame(
    evaluator: Evaluator, result: Result, tally: Tally, suspects: Collection[str]
) -> Explanation:
    """Runs in a forked child, since it turns the rules on and tries inputs that may crash."""
    bare = Explanation(result)
    if not tally.worst:
        return bare
    warm_up()
    return last_answer(partial(_explanations, evaluator, result, tally, suspects), bare)


def _explanations(
    evaluator: Evaluator, result: Result, tally: Tally, suspects: Collection[str]
) -> Iterator[Explanation]:
    """Each is more complete than the one before, so a crash loses only the last step."""
    plain = [(case, ruling) for case, ruling in tally.worst if case.is_plain]
    case, ruling = telling_case(plain or tally.worst)
    check = result.check
    facts = [("case", str(case)), ("result", ruling.detail)]
    blame: list[tuple[str, str]] = []

    culprit = _culprit(evaluator, check, case, ruling, suspects)
    blame += [("where", str(culprit.place))] * bool(str(culprit.place))
    checks = [check, *([culprit.isolated.check] if culprit.isolated else [])]
    blame += [("remedy", text) for text in known_remedies(culprit.place, ruling, checks)]
    blame += [("finding", cause.advice) for cause in known_causes(culprit.place, ruling, checks)]
    yield Explanation(result, (*blame, *facts))

    full = Explanation(result, tuple(facts))
    if part := culprit.isolated:
        # Shrinking a wrong derivative is slow: each step needs finite differences again.
        is_worth_it = work_of(case.sample) <= SMALL_WORK or part.case.sample.size > _READABLE
        shrinks = result.status.is_fault and (is_worth_it or not part.case.wrt)
        full = explain_case(part.evaluator, result, part.check, part.case, shrinks=shrinks)
        full = replace(full, facts=(("within", str(case)), *full.facts))
    elif result.status.is_fault:
        smallest, _ = telling_case(tally.worst)
        shrinks = work_of(smallest.sample) <= SMALL_WORK
        full = explain_case(evaluator, result, check, smallest, shrinks=shrinks)
    yield replace(full, facts=(*blame, *full.facts))

    tried = [("remedy", text) for text in tried_remedies(evaluator, check, case, ruling)]
    yield replace(full, facts=(*blame[:1], *tried, *blame[1:], *full.facts))


def _culprit(
    evaluator: Evaluator, check: str, case: Case, ruling: Ruling, suspects: Collection[str]
) -> Culprit:
    """A function that cannot be traced still gets its smallest case and its remedies."""
    try:
        return find_culprit(evaluator, check, case, ruling, suspects)
    except Exception:
        return Culprit()
