"""Every check, by name."""

from vmap_conformance.checks import batched, composed, randomness
from vmap_conformance.checks.derivatives import derivative_check

CHECKS = {
    "vmap": batched.VMAP,
    "vmap_nested": batched.NESTED,
    "vmap_empty": batched.EMPTY,
    "vmap_inplace": batched.INPLACE,
    "vmap_random": randomness.RANDOM,
    "vmap_errors": batched.ERRORS,
    "vmap_dtypes": batched.DTYPES,
    "grad": derivative_check("grad"),
    "jvp": derivative_check("jvp"),
    "jacrev": derivative_check("jacrev"),
    "jacfwd": derivative_check("jacfwd"),
    "vmap_grad": composed.VMAP_GRAD,
    "vmap_jvp": composed.VMAP_JVP,
    "grad_vmap": composed.GRAD_VMAP,
    "hessian": derivative_check("hessian", None),
    "jacfwd_jacfwd": derivative_check("jacfwd", "jacfwd"),
    "jacrev_jacfwd": derivative_check("jacrev", "jacfwd"),
    "jacrev_jacrev": derivative_check("jacrev", "jacrev"),
}
