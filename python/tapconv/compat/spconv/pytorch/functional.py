"""Sums of tensors whose sites differ."""

import functools

from tapconv import functional
from tapconv._tensor import SparseTensor
from tapconv._tracing import untraced
from tapconv.compat._indexed import Placement
from tapconv.compat.spconv.pytorch.core import SparseConvTensor


@untraced
def sparse_add(*tensors: SparseConvTensor) -> SparseConvTensor:
    """The sum on the union of the sites. If one operand has them all, the result has its rows and its keys."""
    total = functools.reduce(functional.add, [x._native() for x in tensors])
    largest = max(tensors, key=lambda x: len(x.indices))
    x = largest._native()
    if total.sites._is(x.sites):
        return largest.replace_feature(total.features)
    if len(total.sites) == len(x.sites) and _has_every_site(x, total):  # The count alone misleads where sites repeat.
        return largest.replace_feature(functional.upsample(total, 1, x).features)
    result = largest._moved(total.features, Placement.of(total))
    result.indice_dict.clear()
    return result


def _has_every_site(x: SparseTensor, of: SparseTensor) -> bool:
    return bool(functional.upsample(x.with_features(x.features.new_ones(len(x.sites), 1)), 1, of).features.all())


sparse_add_hash_based = sparse_add
