"""All the samples of one op. Each list is made on first use and shared by the checks."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import chain

from vmap_conformance.ops.op import NotApplicable, Op
from vmap_conformance.ops.quirks import Trait
from vmap_conformance.ops.seeding import generator_from
from vmap_conformance.samples import large
from vmap_conformance.samples.crash_reporter import CrashReporter
from vmap_conformance.samples.differentiable import for_derivatives
from vmap_conformance.samples.distinct_lanes import with_distinct_lanes
from vmap_conformance.samples.drawing import draw_samples
from vmap_conformance.samples.effort import STANDARD, Effort
from vmap_conformance.samples.mutations.table import MUTATIONS, Kind, Mutation, Tier
from vmap_conformance.samples.sample import Change, Sample
from vmap_conformance.samples.selection import most_varied

_MAX_CANDIDATES = 12  # the samples that a mutation is tried on
_MAX_DERIVATIVE_SAMPLES = 40


@dataclass
class Pool:
    op: Op
    seed: int = 0
    effort: Effort = STANDARD
    reporter: CrashReporter = field(default_factory=CrashReporter)
    # By `requires_grad`: the samples, and the number that were too large.
    _draws: dict[bool, tuple[list[Sample], int]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.quota = large.Quota()
        self._mutants: dict[tuple[Tier, bool], list[Sample]] = {}

    def with_effort(self, effort: Effort) -> "Pool":
        """A pool of the same draws, which chooses and mutates them anew."""
        return replace(self, effort=effort)

    def drawn(self, requires_grad: bool = False) -> list[Sample]:
        if requires_grad not in self._draws:
            draw = partial(self.op.draw, requires_grad)
            self._draws[requires_grad] = draw_samples(
                self.op, draw, "sample", self.seed, self.reporter
            )
        samples, _ = self._draws[requires_grad]
        return [sample for sample in samples if self.effort.only_sample in ("", sample.key)]

    @property
    def left_out(self) -> int:
        """The number of the op's samples that are too large to run."""
        self.drawn()
        return self._draws[False][1]

    @cached_property
    def runnable(self) -> list[Sample]:
        """The op's own samples, without any that it rejects eagerly."""
        if not self.drawn():
            raise NotApplicable("too-large" if self.left_out else "no-samples")
        accepted = [sample for sample in self.drawn() if not sample.eager.fails]
        if not accepted:
            raise NotApplicable("fails-eagerly")
        samples = [self._with_distinct_lanes(sample) for sample in accepted]
        if self.effort.is_rationed:
            samples += [small for small in map(large.cut_down, samples) if small]
        return samples

    @cached_property
    def own(self) -> list[Sample]:
        """The runnable samples that have a tensor to batch."""
        samples = [sample for sample in self.runnable if sample.tensors]
        if not samples:
            raise NotApplicable("no-tensor-input")
        return samples

    @cached_property
    def differentiable(self) -> list[Sample]:
        """The op's own samples for derivatives, the most varied first."""
        samples = list(filter(None, map(for_derivatives, self._derivative_sources)))
        if not samples:
            raise NotApplicable("not-differentiable")
        return samples

    @cached_property
    def invalid(self) -> list[Sample]:
        """Calls that the eager op rejects: its OpInfo's `error_inputs`, and mutants."""
        listed, _ = draw_samples(self.op, self.op.draw_invalid, "error", self.seed, self.reporter)
        listed = [replace(sample, derivation=Change.LISTED) for sample in listed if sample.tensors]
        return [*(sample for sample in listed if sample.eager.error), *self.mutants(Tier.INVALID)]

    def select(self, samples: Sequence[Sample], count: int) -> list[Sample]:
        """The `count` most varied samples, or all of them in an exhaustive run."""
        return list(samples) if self.effort.exhaustive else most_varied(samples, count)

    def mutants(self, tier: Tier, differentiable: bool = False) -> list[Sample]:
        """What the mutations of this tier make of the op's own samples."""
        if (tier, differentiable) not in self._mutants:
            made = self._mutate_tier(tier, differentiable)
            kept = filter(None, map(for_derivatives, made)) if differentiable else made
            self._mutants[tier, differentiable] = list(kept)
        return self._mutants[tier, differentiable]

    def mutate(
        self,
        sources: Sequence[Sample],
        mutations: Iterable[Mutation],
        keep: Callable[[Sample], bool],
        differentiable: bool = False,
    ) -> Iterator[Sample]:
        """Applies each mutation to the first few sources that give a mutant to `keep`."""
        counts = {m: m.derivative_sources if differentiable else m.sources for m in mutations}
        counts = {
            m: count for m, count in counts.items() if count and not self.op.traits & m.unless
        }
        if not counts:
            return
        candidates = sources
        if self.effort.is_rationed:
            candidates, keep = self.quota.restrict(sources, keep, len(counts))
        candidates = most_varied([s for s in candidates if not s.has_empty_tensor], _MAX_CANDIDATES)
        for mutation, count in counts.items():
            count, more = self.effort.sources(count), mutation.more
            most = count + (more.sources if more.for_derivatives or not differentiable else 0)
            used: list[Sample] = []
            for source in sorted(candidates, key=mutation.avoid):
                if len(used) == most:
                    break
                if len(used) < count or more.feature(source) not in map(more.feature, used):
                    proposed = mutation.apply(source, sources)
                    made = [s for s in proposed if _suits_the_op(s, source) and keep(s)]
                    yield from made
                    used += [source] if made else []

    def _mutate_tier(self, tier: Tier, differentiable: bool) -> Iterator[Sample]:
        is_users = Trait.USERS_OWN in self.op.traits
        if tier is Tier.FURTHER and not is_users:
            return
        if differentiable and is_users and tier in (Tier.CORNER, Tier.RARE):
            return  # we cannot tell whether a tie leaves its domain, as a singular matrix would
        sources = self._derivative_sources if differentiable else self.own
        mutate = partial(self.mutate, sources, differentiable=differentiable)
        rows = [mutation for mutation in MUTATIONS if mutation.tier is tier]
        of_values = [mutation for mutation in rows if mutation.kind is Kind.VALUES]
        of_form = [mutation for mutation in rows if mutation.kind is not Kind.VALUES]
        if tier is Tier.INVALID:
            yield from mutate(rows, lambda sample: bool(sample.eager.error))
        elif tier is Tier.COMMON:
            yield from mutate(of_values, _runs)
            # A NaN where the op had none means that the new form left its domain, as does the
            # variance of one number.
            is_finite = all(sample.has_finite_outputs for sample in sources[:_MAX_CANDIDATES])
            forms = mutate(of_form, _stays_finite if is_finite else _runs)
            yield from forms if self.effort.only_sample else _without_repeats(forms)
        else:
            yield from chain(mutate(of_values, _stays_finite), mutate(of_form, _stays_finite))

    @cached_property
    def _derivative_sources(self) -> list[Sample]:
        if self.effort.is_rationed:
            return self.own  # a user's function draws the same for derivatives, so save the memory
        if not self.effort.only_sample:
            self.own  # noqa: B018  (raises if nothing applies)
        if Trait.UNDEFINED_DERIVATIVE in self.op.traits:
            raise NotApplicable("undefined-on-samples")
        wrapper = self.op.gradcheck_wrapper
        drawn = [replace(s, wrapper=wrapper) for s in self.drawn(requires_grad=True) if s.tensors]
        chosen = self.select(drawn, _MAX_DERIVATIVE_SAMPLES)
        return [self._with_distinct_lanes(sample) for sample in chosen if not sample.eager.fails]

    def _with_distinct_lanes(self, sample: Sample) -> Sample:
        generator = generator_from(self.seed, self.op.name, sample.label)
        if self.effort.is_rationed:
            sample = large.with_distinct_state(large.with_few_lanes(sample), generator)
        return with_distinct_lanes(sample, generator)


def _suits_the_op(mutant: Sample, source: Sample) -> bool:
    """Whether the op's quirks allow this mutant. Some ops must not even be called on it."""
    traits = source.op.traits
    shapes, before = ([tensor.shape for tensor in s.tensors] for s in (mutant, source))
    if Trait.TRUSTS_ITS_INPUT in traits:
        is_same_call = mutant.template is source.template or mutant.derivation == Change.OPTIONS
        return shapes == before and is_same_call
    if Trait.GROWS_UNINITIALISED in traits:
        return all(y.numel() <= mutant.tensors[0].numel() for y in mutant.eager.outputs)
    if Trait.USERS_OWN in traits:  # new 0-d operands would show torch's faults, not the user's
        return len(shapes) == len(before) and shapes.count(()) <= before.count(())  # type: ignore[arg-type]
    return True


def _without_repeats(samples: Iterable[Sample]) -> Iterable[Sample]:
    """Two changes of form often lead to the same call."""
    firsts: dict[str, Sample] = {}
    for sample in samples:
        firsts.setdefault(sample.call_text, sample)
    return firsts.values()


def _runs(sample: Sample) -> bool:
    return bool(sample.eager.outputs) and not sample.eager.grows


def _stays_finite(sample: Sample) -> bool:
    return _runs(sample) and sample.has_finite_outputs
