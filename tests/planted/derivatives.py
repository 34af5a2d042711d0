"""Rules whose values are right, and whose derivatives are wrong in one setting alone."""

from torch._C._functorch import TransformType, get_interpreter_stack

from tests.planted.kit import planted_before_autograd


def vanishing(x, order):
    """Zero, as is each of its derivatives below this order."""
    return (x - x.detach()) ** order


def modes():
    names = {TransformType.Grad: "grad", TransformType.Jvp: "jvp"}
    return "_".join(names[each.key()] for each in get_interpreter_stack() if each.key() in names)


def wrong_under(check, op, order):
    @planted_before_autograd(f"wrong only under {check}", op, check)
    def rule(wrong, stock, x):
        return stock(x) + vanishing(x, order) if wrong and modes() == check else stock(x)


wrong_under("jvp_grad", "log10", 2)
wrong_under("grad_grad_grad", "deg2rad", 3)
wrong_under("grad_jvp_grad", "rad2deg", 3)
wrong_under("jvp_jvp_jvp", "acos", 3)


@planted_before_autograd(
    "autograd outside the transforms is overlooked", "log2", "backward_vmap_grad"
)
def log2(wrong, stock, x):
    return stock(x) + vanishing(x, 2) if wrong and modes() == "grad" else stock(x)


@planted_before_autograd("in place, the tangent stays as it was", "neg", "vmap_jvp_inplace", "neg_")
def neg_(wrong, stock, x):
    if wrong and modes() == "jvp":
        x.detach().mul_(-1)
        return x
    return stock(x)


@planted_before_autograd(
    "another subgradient on a bound", "nn.functional.hardtanh", "jvp", "hardtanh"
)
def hardtanh(wrong, stock, x, low=-1, high=1):
    if wrong and low < high:  # torch's slope on a bound is 0
        return x.where((x >= low) & (x <= high), x.detach().clamp(low, high))
    return stock(x, low, high)


@planted_before_autograd("the gradient reads the ignored triangle", "triangular_solve", "grad")
def triangular_solve(wrong, stock, b, A, upper=True, *options):
    x, copy = stock(b, A, upper, *options)
    ignored = A.tril(-1) if upper else A.triu(1)
    return (x + vanishing(ignored, 1) @ x if wrong else x), copy
