"""Prints the status of each planted op, with the rules in their `wrong` or their `right` form."""

import json
import sys
from functools import partial

from tests.planted import PLANTED
from tests.planted.kit import FRONT
from vmap_conformance.results.check_names import DEFAULT_CHECKS
from vmap_conformance.results.options import Options
from vmap_conformance.runner.sandbox import Sandbox
from vmap_conformance.runner.session import Session

OF_VMAP = [name for name in DEFAULT_CHECKS if name.startswith("vmap") or name == "grad_vmap"]


def results(form):
    options = Options(imports=(f"tests.planted.{form}",))
    session = Session(options)
    session.catalog  # noqa: B018  (loaded once, rather than in every child)
    with Sandbox(session, partial(Session, options)) as sandbox:
        for plant in PLANTED:
            # Before autograd, the right form is torch's own kernel, which the sweep covers.
            is_a_new_rule = form == "right" and plant.key != FRONT
            for check in OF_VMAP if is_a_new_rule else [plant.check]:
                yield sandbox.result(plant.op, check).to_json()


if __name__ == "__main__":
    print(json.dumps(list(results(sys.argv[1]))))
