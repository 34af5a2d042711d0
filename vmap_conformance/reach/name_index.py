"""Puts the index of names together."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial

import torch.nn.functional as F

from vmap_conformance._torch import dispatch
from vmap_conformance._torch.module_db import names_of_test_ops
from vmap_conformance._torch.overloads import only_arranges_data
from vmap_conformance.knowledge.name_keys import packet_of
from vmap_conformance.knowledge.names import NameIndex, OpNames
from vmap_conformance.reach import overloads as reach
from vmap_conformance.reach.modules import spellings_by_module
from vmap_conformance.reach.public_names import public_functions, spellings_by_op
from vmap_conformance.results.result import Result
from vmap_conformance.runner.sandbox import Sandbox
from vmap_conformance.runner.session import Session


def build_index(
    session: Session,
    ops: Sequence[str],
    earlier: Mapping[str, OpNames],
    warn: Callable[[str], None],
) -> NameIndex:
    """Runs `ops` to see what they reach. For the other ops, that is taken from `earlier`."""
    support = {name: dispatch.batching_support(name) for name in dispatch.aten_overloads()}
    reached = {op: earlier[op] for op in session.catalog if op in earlier}
    reach.start_watching()
    try:
        with Sandbox(session, partial(Session, session.options)) as sandbox:
            reached |= {op: _overloads_of(op, sandbox, warn) for op in ops}
    finally:
        reach.stop_watching()

    spellings = spellings_by_op(session.catalog, {op: n.overloads for op, n in reached.items()})
    known = set().union(*spellings.values())
    modules, test_ops = defaultdict(list), names_of_test_ops()
    called = spellings_by_module(known)
    for module in sorted(called):
        its_ops = [op for op in reached if spellings[op] & called[module]]
        for op in [op for op in its_ops if _computes(reached[op])] or its_ops:
            modules[op].append(module)
    named = {
        op: replace(
            names,
            spellings=tuple(sorted(spellings[op])),
            modules=tuple(modules[op]),
            is_test_op=op in test_ops,
        )
        for op, names in reached.items()
    }
    packets = set(map(packet_of, support))
    others = [module for module in called if not called[module]]
    others += [name for name in public_functions() if name not in known and _is_op(name, packets)]
    return NameIndex(session.options.target().torch, named, support, tuple(sorted(others)))


def _overloads_of(op: str, sandbox: Sandbox, warn: Callable[[str], None]) -> OpNames:
    own: set[str] = set()
    forward: set[str] = set()
    backward: set[str] = set()
    for check in (*reach.FORWARD, reach.DERIVATIVES):
        found = sandbox.run(reach.reach_of, op, check)
        if isinstance(found, Result):
            warn(f"{op} under {check} is not counted: {found.detail}")
        else:
            own |= found.own
            (forward if check in reach.FORWARD else backward).update(found.all)
    return OpNames(
        overloads=tuple(sorted(own)),
        forward=tuple(sorted(forward)),
        backward=tuple(sorted(backward - forward)),
    )


def _computes(names: OpNames) -> bool:
    """False for views and factories, which a user who looks up a module does not mean."""
    return not all(map(only_arranges_data, names.overloads))


def _is_op(spelling: str, packets: set[str]) -> bool:
    name = spelling.rpartition(".")[2]
    is_layer = spelling.startswith("F.") and getattr(F, name).__module__ == F.__name__
    return not name.startswith("_") and (is_layer or packet_of(spelling) in packets)
