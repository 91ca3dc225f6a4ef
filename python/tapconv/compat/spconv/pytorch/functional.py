"""Sums of tensors whose sites differ."""

import functools

from tapconv import functional
from tapconv.compat._indexed import Placement
from tapconv.compat.spconv.pytorch.core import SparseConvTensor


def sparse_add(*tensors: SparseConvTensor) -> SparseConvTensor:
    """The sum on the union of the sites. If one operand has them all, the result has its rows and its keys."""
    total = functools.reduce(functional.add, [x._native() for x in tensors])
    largest = max(tensors, key=lambda x: len(x.indices))
    if len(total.sites) == len(largest.indices):
        sites = largest._native().sites
        return largest.replace_feature(
            (total if total.sites is sites else functional.upsample(total, 1, sites)).features
        )
    result = largest._moved(total.features, Placement.of(total))
    result.indice_dict.clear()
    return result


sparse_add_hash_based = sparse_add
