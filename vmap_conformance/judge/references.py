"""Everything that a trial's answer can be held against, each computed only when asked for."""

from collections.abc import Hashable
from contextlib import suppress
from functools import cached_property, lru_cache, partial

import torch

from vmap_conformance.checks.case import Promise, Trial
from vmap_conformance.judge.answer import Answer, ask_reference
from vmap_conformance.judge.compare import entries
from vmap_conformance.judge.differences import FiniteDifferences
from vmap_conformance.ops.quirks import Trait
from vmap_conformance.ops.tensors import copy_with_storage, identical
from vmap_conformance.samples.own_calls import own_calls
from vmap_conformance.samples.sample import Sample
from vmap_conformance.transforms import forms
from vmap_conformance.transforms.steps import Form
from vmap_conformance.transforms.stopped import holding_constants

Loops = dict[Hashable, Answer]  # the plain references of one sample, by `Trial.loop_key`

_MAX_ROWS = 150


class References:
    def __init__(self, trial: Trial, loops: Loops | None = None) -> None:
        self._trial = trial
        self._loops = {} if loops is None or trial.loop_key is None else loops
        self._differences: dict[bool | None, FiniteDifferences | None] = {}

    @cached_property
    def plain(self) -> Answer:
        """The loop over contiguous lanes, and plain autograd."""
        key = self._trial.loop_key
        if key not in self._loops:
            self._loops[key] = ask_reference(self._trial)
        return self._loops[key]

    @cached_property
    def strided(self) -> Answer:
        """The same, with each lane left where it lies in the batch."""
        layers = [
            partial(form, copy=False) if form.func is forms.loop else form
            for form in self._trial.reference_forms()
        ]
        return ask_reference(self._trial, layers, [*map(copy_with_storage, self._trial.inputs)])

    @cached_property
    def by_forward_mode(self) -> Answer:
        """The same, with its one derivative taken by plain forward mode."""

        def forward(form: Form) -> Form:
            if form.func is forms.autograd_jacobian:
                return partial(forms.forward_ad_jacobian, **form.keywords)
            return partial(form, jvp=forms.forward_ad_jvp) if "jvp" in form.keywords else form

        return ask_reference(self._trial, [*map(forward, self._trial.reference_forms())])

    @cached_property
    def by_reverse_mode(self) -> Answer:
        """The same, with a batch of tangents taken by reverse mode."""
        # Two backward passes are cheaper than one for each output, but rest on a further formula.
        rows = sum(output.numel() for output in self._trial.case.sample.eager.outputs)
        jvp = forms.reverse_jvp if rows <= _MAX_ROWS else torch.autograd.functional.jvp
        layers = [
            partial(form, jvp=jvp) if "jvp" in form.keywords else form
            for form in self._trial.reference_forms()
        ]
        return ask_reference(self._trial, layers)

    @cached_property
    def beside_zeros(self) -> list[Answer]:
        """The same, with each zero made a tiny number. Formulas are often wrong only at a zero.

        In float16, a number whose powers do not underflow is hardly tiny, so it tries two.
        """
        inputs, wrt = self._trial.inputs, self._trial.case.wrt

        def at(most: float) -> Answer:
            def moved(x: torch.Tensor) -> torch.Tensor:
                return x.where(x != 0, min(torch.finfo(x.dtype).smallest_normal ** 0.25, most))

            beside = forms.replaced(inputs, wrt, [moved(inputs[i]) for i in wrt])
            return ask_reference(self._trial, inputs=beside)

        has_float16 = any(inputs[i].dtype is torch.float16 for i in wrt)
        return [at(1.0), *([at(2**-10)] if has_float16 else [])]

    @cached_property
    def on_zeros(self) -> Answer:
        return ask_reference(self._trial, inputs=[*map(torch.zeros_like, self._trial.inputs)])

    @property
    def wants_differences(self) -> bool:
        """Whether they judge the transform."""
        return self._has_a_true_derivative and not self._trial.case.is_rescaled

    @property
    def _has_a_true_derivative(self) -> bool:
        has_own = Trait.OWN_DERIVATIVE in self._trial.case.sample.op.traits
        return self._trial.promise is Promise.DERIVATIVE and not has_own

    @property
    def stops_gradients(self) -> bool:
        case = self._trial.case
        may_stop = Trait.MAY_STOP_GRADIENTS in case.sample.op.traits
        return may_stop and _stops_gradients(case.sample, case.wrt, case.lanes_used)

    @property
    def runs_users_backward(self) -> bool:
        """If so, a wrong result of plain autograd is the user's fault, not the oracle's."""
        sample = self._trial.case.sample
        return Trait.USERS_OWN in sample.op.traits and (
            sample.uses_custom_op or bool(own_calls(sample))
        )

    def differences(self, reverse_mode: bool) -> FiniteDifferences | None:
        """Of the function as autograd sees it, with what it detaches held still.

        `no_grad` stops reverse mode only. None if the op raises beside its input.
        """
        return self.differences_at_any_scale(reverse_mode) if self.wants_differences else None

    def differences_at_any_scale(self, reverse_mode: bool) -> FiniteDifferences | None:
        if not self._has_a_true_derivative:
            return None
        no_grad = reverse_mode if self.stops_gradients else None
        if no_grad not in self._differences:
            case, around_op = self._trial.case, []
            if no_grad is not None:
                lanes = case.sample.lanes[: case.lanes_used]
                points = {i: [lane[i] for lane in lanes] for i in case.wrt}
                around_op.append(partial(holding_constants, points=points, no_grad=no_grad))
            found = FiniteDifferences(self._trial, around_op)
            self._differences[no_grad] = None if found.usual.answer.error else found
        return self._differences[no_grad]


@lru_cache(maxsize=4)  # a sample's cases come in a row
def _stops_gradients(sample: Sample, wrt: tuple[int, ...], lanes: int) -> bool:
    """Differences that hold constants are costly, so first see whether there are any."""
    call = forms.seeded(sample, sample.op.device, sample.op.generators)
    with suppress(Exception), sample.as_a_reference():  # the function may reject the moved input
        for lane in sample.lanes[:lanes]:
            moved = forms.replaced(lane, wrt, [_moved(lane[i]) for i in wrt])
            held = holding_constants(call, {i: [lane[i]] for i in wrt})
            if not identical(entries(held(*moved)), entries(call(*moved))):
                return True
        return False
    return True


def _moved(x: torch.Tensor) -> torch.Tensor:
    shares = torch.arange(1, x.numel() + 1, device=x.device).sin().reshape(x.shape)
    return x + shares.to(x.dtype) * (0.01 + x.abs() / 8)
