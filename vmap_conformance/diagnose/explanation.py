"""Why a result has its status: the smallest case, what came, what was wanted, and a script."""

import textwrap
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch

from vmap_conformance._torch.fallbacks import watching_fallbacks
from vmap_conformance._torch.opinfo_db import without_reseeding
from vmap_conformance._torch.pytree import tree_map
from vmap_conformance.checks.case import Case, Trial
from vmap_conformance.checks.registry import check_named
from vmap_conformance.checks.stack import GRADS_BATCHED
from vmap_conformance.diagnose import repro, without_vmap
from vmap_conformance.diagnose.shrink import is_faint, is_tiny, passing_neighbours, shrink
from vmap_conformance.diagnose.source import Source, function_source
from vmap_conformance.judge.ruling import Ruling
from vmap_conformance.knowledge.glossary import EXCUSES
from vmap_conformance.ops.op import NotApplicable
from vmap_conformance.results.result import Result, Status
from vmap_conformance.runner.evaluator import Evaluator, cases_of
from vmap_conformance.runner.sandbox import Sandbox
from vmap_conformance.runner.session import Session
from vmap_conformance.samples.mutations.table import Tier, mutation_of
from vmap_conformance.samples.sample import Sample
from vmap_conformance.text import plural, printable

_MAX_VALUE_LINES = 12
_ORDINARY = (Tier.AUTOCAST, Tier.HALF)  # the mutations that make no corner case


@dataclass(frozen=True)
class Explanation:
    result: Result
    facts: tuple[tuple[str, str], ...] = ()  # label and text
    script: str = ""

    def texts(self, label: str) -> tuple[str, ...]:
        return tuple(printable(text) for each, text in self.facts if each == label)

    def __str__(self) -> str:
        result = self.result
        facts = self.facts or (("case", result.case), ("result", result.detail))
        lines = [f"{result.op} under {result.check}: {result.verdict}{_extent(result)}"]
        excused = [
            ("excused", f"{n} {code}: {EXCUSES[code]}") for code, n in result.excused.items()
        ]
        for label, text in (*facts, *excused):
            if text:
                lines.append(f"  {label:<8}{textwrap.indent(text, ' ' * 10).lstrip()}")
        return printable("\n".join(lines))


def _extent(result: Result) -> str:
    counts = {
        "of empty or constant data": result.trivial,
        "with equal lanes": result.same_lanes,
        "samples too large to run": result.left_out,
    }
    parts = [plural(result.cases, "comparison"), *(f"{n} {k}" for k, n in counts.items() if n)]
    return f" ({', '.join(parts)})" if result.cases else ""


def explain(
    evaluator: Evaluator, check: str, setup: Sequence[str] = (), shrinks: bool = True
) -> Explanation:
    result, tally = evaluator.examine(check)
    if not result.status.is_fault:
        return Explanation(result)
    return explain_case(evaluator, result, check, telling_case(tally.worst)[0], setup, shrinks)


def telling_case(rulings: Sequence[tuple[Case, Ruling]]) -> tuple[Case, Ruling]:
    """The most ordinary, and of those the smallest. Wrong values matter more than a wrong dtype."""

    def oddness(pair: tuple[Case, Ruling]) -> tuple[int, ...]:
        (case, ruling), sample = pair, pair[0].sample
        is_corner = any(mutation_of(made).tier not in _ORDINARY for made in sample.made_by)
        is_lost = not sample.has_finite_outputs
        odd = is_faint(ruling), is_tiny(sample), is_lost, is_corner, bool(case.focus)
        return "dtype" in ruling.codes, *odd, sample.size

    return min(rulings, key=oddness)


def explain_case(
    evaluator: Evaluator,
    result: Result,
    check: str,
    case: Case,
    setup: Sequence[str] = (),
    shrinks: bool = True,
) -> Explanation:
    """The case may be of one call inside the result's function, and under another check."""
    with evaluator.trying(check) as try_case:
        trial, ruling = shrink(case, try_case) if shrinks else try_case(case)
        if ruling.wrong_kernel:
            script = repro.kernel_script(ruling, evaluator.op.device, setup)
            return Explanation(result, (("case", str(case)), ("result", ruling.detail)), script)
        passing = passing_neighbours(trial.case, try_case) if shrinks else []
        script = repro.script(f"{evaluator.op.name} under {check}", trial, ruling, setup)
        rules = rules_of(case.sample)
    shown = replace(trial.case, sample=replace(trial.case.sample, label=_origin(case, trial.case)))
    facts = [
        ("case", str(shown)),
        ("result", ruling.detail),
        ("got", _values(ruling.got)),
        ("wanted", _values(ruling.want)),
        *(("passes", f"with {change}") for change in passing),
        *(("rule", f"{name} at {where}") for name, where in _relevant(rules, trial).items()),
    ]
    if not result.status.is_fault:
        return Explanation(result, tuple(facts), script)
    if trial.compile_step:
        facts.append(("cause", _without_compile(evaluator, check, trial)))
    elif check == GRADS_BATCHED:
        facts.append(("cause", "it passes with one cotangent at a time"))
    elif trial.order:
        with evaluator.trying(check, api=without_vmap) as try_case:
            also = try_case(trial.case)[1].status.is_fault
        facts.append(("cause", "it also fails without vmap" if also else "it passes without vmap"))
    elif trial.case.layouts and result.status is not Status.ACCEPTS:
        facts.append(("cause", "it passes without vmap"))
    return Explanation(result, tuple(facts), script)


def _without_compile(evaluator: Evaluator, check: str, trial: Trial) -> str:
    rest = "_".join(step for step in check.split("_") if step != "compile")
    if rest:
        with evaluator.trying(rest) as try_case:
            if try_case(trial.case)[1].status.is_fault:
                return "it also fails without compile"
    return "it passes without compile"


def explain_in_sandbox(sandbox: Sandbox, op: str, check: str) -> Explanation:
    found = sandbox.run(_explain_in_session, op, check)
    if isinstance(found, Explanation):
        return found
    script = sandbox.run(partial(_script_for_death, found), op, check)
    if script and isinstance(script, str):
        return Explanation(found, script=script)
    # It died outside the check's cases: shrinking may break a contract that the op never tests.
    found = sandbox.run(partial(_explain_in_session, shrinks=False), op, check)
    return found if isinstance(found, Explanation) else Explanation(found)


def _explain_in_session(session: Session, op: str, check: str, shrinks: bool = True) -> Explanation:
    try:
        return explain(session.evaluator(op), check, _setup_lines(session), shrinks)
    except NotApplicable:
        return Explanation(session.result(op, check))


def _script_for_death(death: Result, session: Session, op: str, check: str) -> str:
    """The script for the case in which a process died, written without running that case."""
    evaluator = session.evaluator(op)
    with watching_fallbacks(), without_reseeding():
        for pool in evaluator.pools:
            cases = (case for case in cases_of(check, pool) if isinstance(case, Case))
            for case in cases:
                if str(case) == death.case:
                    trial = check_named(check).trial(case, evaluator.setting(pool))
                    ruling = Ruling(death.status, detail=death.detail)
                    return repro.script(f"{op} under {check}", trial, ruling, _setup_lines(session))
    return ""


def _setup_lines(session: Session) -> list[str]:
    options = session.options
    lines = ["import batch_rules; batch_rules.install()"] * options.rules
    if options.imports:
        lines.append("torch.vmap(lambda x: x)(torch.zeros(1))  # must precede any rule")
    return lines + [f"import {module.removesuffix('.py')}" for module in options.imports]


def rules_of(sample: Sample) -> dict[str, str]:
    """Where the hand-written vmap, backward and jvp rules are that a call goes through."""
    source = Source()
    function_source(sample, source)
    return source.rules


def _relevant(rules: dict[str, str], trial: Trial) -> dict[str, str]:
    wanted = {"vmap": True, "backward": trial.order > 0, "jvp": trial.uses_forward_mode}
    return {name: rule for name, rule in rules.items() if wanted[name]}


def _origin(found: Case, shrunk: Case) -> str:
    return found.sample.label + (", shrunk" if shrunk.sample is not found.sample else "")


def _values(tree: Any) -> str:
    if tree is None:
        return ""
    lines = str(tree_map(lambda x: x.detach() if torch.is_tensor(x) else x, tree)).splitlines()
    lines = [line for line in lines if line.strip()]
    return "\n".join(lines[:_MAX_VALUE_LINES] + ["..."] * (len(lines) > _MAX_VALUE_LINES))
