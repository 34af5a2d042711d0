"""LSTM, GRU and RNN. torch's kernels update a state in place, which vmap cannot follow."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from batch_rules.registry import precedes

State = Sequence[Tensor]  # the hidden state first
# From the input's and the hidden state's share of the gates, and the state, to the next state.
Cell = Callable[[Tensor, Tensor, State], State]


def _lstm(from_input: Tensor, from_hidden: Tensor, state: State) -> State:
    admit, keep, candidate, emit = (from_input + from_hidden).chunk(4, -1)
    memory = keep.sigmoid() * state[1] + admit.sigmoid() * candidate.tanh()
    return emit.sigmoid() * memory.tanh(), memory


def _gru(from_input: Tensor, from_hidden: Tensor, state: State) -> State:
    inputs, hiddens = from_input.chunk(3, -1), from_hidden.chunk(3, -1)
    reset, keep = ((inputs[i] + hiddens[i]).sigmoid() for i in range(2))
    candidate = (inputs[2] + reset * hiddens[2]).tanh()
    return (candidate + keep * (state[0] - candidate),)


def _tanh(from_input: Tensor, from_hidden: Tensor, state: State) -> State:
    return ((from_input + from_hidden).tanh(),)


def _relu(from_input: Tensor, from_hidden: Tensor, state: State) -> State:
    return ((from_input + from_hidden).relu(),)


def _affine(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return x @ weight.mT if bias is None else x @ weight.mT + bias


def _one_direction(
    cell: Cell, sequence: Tensor, state: State, params: State, has_biases: bool, backwards: bool
) -> tuple[Tensor, State]:
    w_ih, w_hh, *rest = params
    b_ih, b_hh, *projection = rest if has_biases else (None, None, *rest)
    steps = _affine(sequence, w_ih, b_ih).unbind(0)
    hidden = []
    for from_input in reversed(steps) if backwards else steps:
        state = cell(from_input, _affine(state[0], w_hh, b_hh), state)
        if projection:
            state = _affine(state[0], projection[0]), state[1]  # type: ignore[arg-type]
        hidden.append(state[0])
    return torch.stack(hidden[::-1] if backwards else hidden), state


def recurrent(name: str, cell: Cell) -> None:
    @precedes(f"aten::{name}_cell")
    def one_step(
        stock: Any, x: Tensor, hx: Any, w_ih: Tensor, w_hh: Tensor, b_ih: Any, b_hh: Any
    ) -> Any:
        state = (hx,) if isinstance(hx, Tensor) else hx
        state = cell(_affine(x, w_ih, b_ih), _affine(state[0], w_hh, b_hh), state)
        return state[0] if isinstance(hx, Tensor) else tuple(state)

    @precedes(
        f"aten::{name}.input", avoids=["aten::mkldnn_rnn_layer", "aten::mkldnn_rnn_layer_backward"]
    )
    def all_steps(
        stock: Any,
        x: Tensor,
        hx: Any,
        params: list[Tensor],
        has_biases: bool,
        num_layers: int,
        dropout: float,
        train: bool,
        bidirectional: bool,
        batch_first: bool,
    ) -> tuple[Tensor, ...]:
        starts = list(zip(*(each.unbind(0) for each in ([hx] if isinstance(hx, Tensor) else hx))))
        share = len(params) // len(starts)
        sequence = x.transpose(0, 1) if batch_first else x
        ends: list[State] = []
        for layer in range(num_layers):
            if layer and dropout and train:
                sequence = torch.dropout(sequence, dropout, True)
            outputs = []
            for backwards in (False, True)[: 1 + bidirectional]:
                start, own = starts[len(ends)], params[len(ends) * share :][:share]
                output, end = _one_direction(cell, sequence, start, own, has_biases, backwards)
                outputs.append(output)
                ends.append(end)
            sequence = torch.cat(outputs, -1) if bidirectional else outputs[0]
        return sequence.transpose(0, 1) if batch_first else sequence, *map(torch.stack, zip(*ends))


recurrent("lstm", _lstm)
recurrent("gru", _gru)
recurrent("rnn_tanh", _tanh)
recurrent("rnn_relu", _relu)
