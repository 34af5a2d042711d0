"""The table of mutations, and how the pool applies its rows."""

import inspect
from dataclasses import replace

import pytest
import torch

from tests.planted.functions import rand
from vmap_conformance.ops.op import Example, Op
from vmap_conformance.ops.quirks import Trait
from vmap_conformance.samples.effort import STANDARD, THOROUGH, Effort
from vmap_conformance.samples.mutations import dims, dtypes, options, shapes, values
from vmap_conformance.samples.mutations.table import MUTATIONS, Tier, is_degenerate, mutation_of
from vmap_conformance.samples.pool import Pool

CUMSUM = Op("cumsum", torch.cumsum, lambda _: [Example((rand(2, n), 1), {}) for n in range(2, 10)])


def sources_of(generate, mutants):
    return {sample.key.partition("/")[0] for sample in mutants if generate in sample.made_by}


@pytest.mark.parametrize("module", [dims, dtypes, options, shapes, values])
def test_every_generator_has_a_row(module):
    functions = {f for _, f in inspect.getmembers(module, inspect.isfunction)}
    public = {f for f in functions if f.__module__ == module.__name__ and f.__name__[0] != "_"}
    assert public and public <= {row.generate for row in MUTATIONS}


def test_no_two_generators_share_a_name_and_so_a_key():
    generators = {row.generate for row in MUTATIONS}
    assert len({generate.__name__ for generate in generators}) == len(generators)


@pytest.mark.parametrize(("effort", "count"), [(STANDARD, 2), (THOROUGH, 6)])
def test_the_effort_scales_the_number_of_sources(effort, count):
    mutants = Pool(CUMSUM, effort=effort).mutants(Tier.COMMON)
    assert len(sources_of(values.spread_values, mutants)) == count


def test_a_pin_mutates_only_its_own_sample():
    pool = Pool(CUMSUM, effort=Effort.for_pin("5/other_ranks/1"))
    assert sources_of(shapes.other_ranks, pool.mutants(Tier.COMMON)) == {"5"}


def test_a_trait_switches_a_row_off():
    erratic = replace(CUMSUM, traits=Trait.ERRATIC_ON_ZEROS)
    assert sources_of(values.exact_zeros, Pool(CUMSUM).mutants(Tier.COMMON))
    assert not sources_of(values.exact_zeros, Pool(erratic).mutants(Tier.COMMON))


def test_a_mutant_of_a_mutant_remembers_both_mutations():
    source = Pool(CUMSUM).own[0]
    (zero_dim,) = mutation_of(shapes.zero_dim_call).apply(source)
    (narrow,) = mutation_of(dtypes.single_precision).apply(zero_dim)
    assert narrow.key == "0/zero_dim_call/0/single_precision/0"
    assert is_degenerate(narrow) and not is_degenerate(source)
