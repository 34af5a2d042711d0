"""Orders samples so that any first few differ from each other as much as they can."""

from collections.abc import Hashable, Sequence

from torch import Tensor

from vmap_conformance.samples.sample import Sample

_WEIGHT_OF_A_PATH = 3  # another path through the op shows more than another option does


def most_varied(samples: Sequence[Sample], count: int) -> list[Sample]:
    """Up to `count` samples, each showing the most that the earlier ones did not."""
    must_choose = len(samples) > count
    remaining = {
        sample: _features(sample, must_choose) for sample in sorted(samples, key=richness)[::-1]
    }
    chosen: list[Sample] = []
    seen: set[Hashable] = set()
    while remaining and len(chosen) < count:
        best = max(remaining, key=lambda sample: len(remaining[sample] - seen))
        if remaining[best] <= seen and seen:
            seen = set()  # everything is covered: go round again
            continue
        seen |= remaining.pop(best)
        chosen.append(best)
    return chosen


def richness(sample: Sample) -> tuple[bool, int, int, int]:
    """Greater for a sample that can show more: not empty, more tensors, more dims, yet small."""
    dims = sum(min(3, sum(size > 1 for size in tensor.shape)) for tensor in sample.tensors)
    return not sample.has_empty_tensor, min(len(sample.tensors), 4), dims, -sample.size


def path_of(sample: Sample) -> Hashable:
    """Samples that differ in this take different paths through the op."""
    return frozenset(sample.kernels), frozenset(tensor.dtype for tensor in sample.tensors)


def modes_of(sample: Sample) -> Hashable:
    """Its options such as `padding_mode`, with the flags that qualify them."""
    named = {k: v for k, v in sample.template.constants() if isinstance(v, str | bool)}
    return tuple(named.items()) if any(str(key).endswith("mode") for key in named) else ()


def has_a_float(sample: Sample) -> bool:
    return any(type(value) is float for _, value in sample.template.constants())


def has_size_one(sample: Sample) -> bool:
    return any(1 in tensor.shape for tensor in sample.tensors)


def _features(sample: Sample, with_kernels: bool) -> set[Hashable]:
    features: set[Hashable] = {tuple(sample.template.slots), tuple(t.dim() for t in sample.tensors)}
    if with_kernels and not sample.derivation:
        features |= {(copy, frozenset(sample.kernels)) for copy in range(_WEIGHT_OF_A_PATH)}
    for key, value in sample.template.constants():
        features.add(
            (key, "other" if callable(value) or isinstance(value, Tensor) else repr(value))
        )
    for position, tensor in enumerate(sample.tensors[:6]):
        is_square = tensor.dim() > 1 and tensor.shape[-1] == tensor.shape[-2]
        features.add((position, tensor.dim(), tensor.numel() == 0, 1 in tensor.shape, is_square))
        features.add((position, tensor.dtype))
    return features
