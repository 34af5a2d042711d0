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
    is_filled = all(tensor.numel() for tensor in sample.tensors)
    return is_filled, min(len(sample.tensors), 4), dims, -sample.size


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
    return features
