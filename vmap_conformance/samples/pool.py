"""All the samples of one op, each list made once and shared by the checks."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import chain

from vmap_conformance.ops.op import NotApplicable, Op
from vmap_conformance.ops.quirks import Trait
from vmap_conformance.ops.seeding import generator_from
from vmap_conformance.samples import corners, derived, rarities
from vmap_conformance.samples.crash_trail import Trail
from vmap_conformance.samples.derived import Derivation
from vmap_conformance.samples.differentiable import for_derivatives
from vmap_conformance.samples.drawing import draw_samples
from vmap_conformance.samples.sample import Sample
from vmap_conformance.samples.variety import has_a_float, modes_of, most_varied, path_of
from vmap_conformance.samples.vary import with_distinct_lanes

# In what a derivation's further sources must differ from its earlier ones, and how many it takes.
_FURTHER_SOURCES: dict[Derivation, tuple[Callable[[Sample], Hashable], int]] = {
    corners.on_edges: (modes_of, 11),
    rarities.one_size_of_one: (modes_of, 6),
    derived.identity_matrices: (path_of, 3),
    derived.python_scalars: (has_a_float, 1),
    derived.size_one_operands: (path_of, 1),
    derived.zero_dim_call: (path_of, 1),
    derived.zero_dim_operands: (path_of, 1),
}
_FURTHER_ONLY_WHERE_CHEAP = (derived.size_one_operands, derived.zero_dim_operands)


@dataclass
class Pool:
    op: Op
    seed: int = 0
    thorough: bool = False
    trail: Trail = field(default_factory=Trail)
    source: str = ""  # if set, the key of the one sample that all others are made from
    draws: dict[bool, tuple[list[Sample], int]] = field(default_factory=dict)

    def around(self, key: str) -> "Pool":
        """A thorough pool of the same draws, narrowed to the sample with this key and its kin."""
        return replace(self, thorough=True, source=key.partition("/")[0])

    def _drawn(self, requires_grad: bool) -> tuple[list[Sample], int]:
        if requires_grad not in self.draws:
            draw = partial(self.op.draw, requires_grad)
            self.draws[requires_grad] = draw_samples(self.op, draw, "sample", self.seed, self.trail)
        samples, left_out = self.draws[requires_grad]
        return [sample for sample in samples if self.source in ("", sample.key)], left_out

    @property
    def left_out(self) -> int:
        return self._drawn(requires_grad=False)[1]

    @cached_property
    def runnable(self) -> list[Sample]:
        """The op's own samples, less any that it rejects eagerly."""
        samples, left_out = self._drawn(requires_grad=False)
        if not samples:
            raise NotApplicable("too-large" if left_out else "no-samples")
        accepted = [sample for sample in samples if not sample.eager.fails]
        if not accepted:
            raise NotApplicable("fails-eagerly")
        return [self._distinct(sample) for sample in accepted]

    @cached_property
    def own(self) -> list[Sample]:
        """The runnable samples that have something to batch."""
        samples = [sample for sample in self.runnable if sample.tensors]
        if not samples:
            raise NotApplicable("no-tensor-input")
        return samples

    @cached_property
    def derived(self) -> list[Sample]:
        return list(self._accepted(self.own))

    @cached_property
    def corners(self) -> list[Sample]:
        return list(self._in_corners(self.own, values_from=3))

    @cached_property
    def rarities(self) -> list[Sample]:
        if Trait.USERS_OWN in self.op.traits:
            return []
        of_values = () if Trait.NEEDS_GENERIC_VALUES in self.op.traits else rarities.OF_VALUES
        derivations = [*of_values, *rarities.OF_FORM, rarities.telling_options(self.own)]
        return list(self.derive(self.own, derivations, _is_in_domain))

    @cached_property
    def differentiable_rarities(self) -> list[Sample]:
        if self.op.traits & (Trait.USERS_OWN | Trait.NEEDS_GENERIC_VALUES):
            return []
        made = self.derive(self._for_derivatives, rarities.AT_KINKS, _is_in_domain, per_kind=1)
        return [sample for sample in map(for_derivatives, made) if sample]

    @cached_property
    def invalid(self) -> list[Sample]:
        """Calls that the eager op rejects: those its author lists, and derived ones."""
        listed, _ = draw_samples(self.op, self.op.draw_invalid, "error", self.seed, self.trail)
        listed = [replace(sample, derivation="listed") for sample in listed if sample.tensors]
        made = self.derive(self.own, derived.INVALID, wanted=lambda s: bool(s.eager.error))
        return [*(sample for sample in listed if sample.eager.error), *made]

    @cached_property
    def differentiable(self) -> tuple[list[Sample], list[Sample]]:
        """Samples for derivatives: the op's own, the most varied first, and derived ones."""
        own = [sample for sample in map(for_derivatives, self._for_derivatives) if sample]
        if not own:
            raise NotApplicable("not-differentiable")
        made = map(for_derivatives, self._accepted(self._for_derivatives, per_kind=1))
        return own, [sample for sample in made if sample]

    @cached_property
    def differentiable_corners(self) -> list[Sample]:
        if Trait.USERS_OWN in self.op.traits:
            return []  # nothing tells whether a tie leaves its domain, as by a singular matrix
        made = map(for_derivatives, self._in_corners(self._for_derivatives))
        return [sample for sample in made if sample]

    @cached_property
    def _for_derivatives(self) -> list[Sample]:
        if not self.source:
            self.own  # noqa: B018  (raises if nothing applies)
        if Trait.UNDEFINED_DERIVATIVE in self.op.traits:
            raise NotApplicable("undefined-on-samples")
        drawn, _ = self._drawn(requires_grad=True)
        drawn = [replace(s, wrapper=self.op.gradcheck_wrapper) for s in drawn if s.tensors]
        return [self._distinct(s) for s in self.some(drawn, 40) if not s.eager.fails]

    def some(self, samples: Sequence[Sample], count: int) -> list[Sample]:
        """The `count` most varied samples; in a thorough run, all of them."""
        return list(samples) if self.thorough else most_varied(samples, count)

    def derive(
        self,
        sources: Sequence[Sample],
        derivations: Iterable[Derivation],
        wanted: Callable[[Sample], bool],
        per_kind: int = 2,
    ) -> Iterator[Sample]:
        """For each derivation, what it makes of the first `per_kind` sources that suit it.

        Some also go on to a few more, which are unlike those in what matters to them.
        """
        filled = [s for s in sources if all(tensor.numel() for tensor in s.tensors)]
        candidates = most_varied(filled, 12)
        # Along a dim of size 1, nothing can tie.
        thick_first = sorted(candidates, key=lambda s: any(1 in t.shape for t in s.tensors))
        count = per_kind * (3 if self.thorough else 1)
        for derivation in derivations:
            kind_of, more = _FURTHER_SOURCES.get(derivation, (path_of, 0))
            more *= per_kind > 1 or derivation not in _FURTHER_ONLY_WHERE_CHEAP
            used: list[Sample] = []
            for source in thick_first if derivation is corners.ties else candidates:
                if len(used) == count + more:
                    break
                if len(used) < count or kind_of(source) not in map(kind_of, used):
                    proposed = derived.keyed(derivation, source)
                    made = [s for s in proposed if self._is_apt(s, source) and wanted(s)]
                    yield from made
                    used += [source] * bool(made)

    def _is_apt(self, made: Sample, source: Sample) -> bool:
        traits = self.op.traits
        shapes, before = ([tensor.shape for tensor in s.tensors] for s in (made, source))
        if Trait.TRUSTS_ITS_INPUT in traits:
            is_same_call = made.template is source.template or made.derivation == "options"
            return shapes == before and is_same_call
        if Trait.GROWS_UNINITIALISED in traits:
            return all(y.numel() <= made.tensors[0].numel() for y in made.eager.outputs)
        if Trait.USERS_OWN in traits:  # new 0-d operands would show torch's faults, not the op's
            return len(shapes) == len(before) and shapes.count(()) <= before.count(())  # type: ignore[arg-type]
        return True

    def _accepted(self, sources: Sequence[Sample], per_kind: int = 2) -> Iterator[Sample]:
        def is_accepted(sample: Sample) -> bool:
            return bool(sample.eager.outputs) and not sample.eager.grows

        def is_in_domain(sample: Sample) -> bool:
            # A new NaN means that the derivation left the domain, as the variance of one number.
            return is_accepted(sample) and (sample.has_finite_outputs or not always_finite)

        always_finite = all(sample.has_finite_outputs for sample in sources[:12])
        of_values = list(derived.OF_VALUES)
        if Trait.ERRATIC_ON_ZEROS in self.op.traits:
            of_values.remove(derived.exact_zeros)
        yield from self.derive(sources, of_values, is_accepted, 2)
        of_form = chain(
            self.derive(sources, derived.DEGENERATE, is_in_domain, per_kind),
            self.derive(sources, derived.OF_FORM, is_in_domain, per_kind),
        )
        yield from of_form if self.source else _without_repeats(of_form)

    def _in_corners(self, sources: Sequence[Sample], values_from: int = 1) -> Iterator[Sample]:
        of_values = () if Trait.NEEDS_GENERIC_VALUES in self.op.traits else corners.OF_VALUES
        # A user's function is asked about values alone: other forms would show torch's faults.
        of_form = [*corners.OF_FORM, corners.options_unseen_in(sources)]
        of_form = [] if Trait.USERS_OWN in self.op.traits else of_form
        yield from self.derive(sources, of_values, _is_in_domain, per_kind=values_from)
        yield from self.derive(sources, of_form, _is_in_domain, per_kind=1)

    def _distinct(self, sample: Sample) -> Sample:
        return with_distinct_lanes(sample, generator_from(self.seed, self.op.name, sample.label))


def _without_repeats(samples: Iterable[Sample]) -> Iterable[Sample]:
    """Two changes of form often end in the same call."""
    firsts: dict[str, Sample] = {}
    for sample in samples:
        firsts.setdefault(sample.call_text, sample)
    return firsts.values()


def _is_in_domain(sample: Sample) -> bool:
    return bool(sample.eager.outputs) and sample.has_finite_outputs and not sample.eager.grows
