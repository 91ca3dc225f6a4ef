"""Two gloo ranks against one process, with models that take and return sparse tensors."""

import datetime
import functools
import itertools
import os

import torch
from torch import distributed
from torch.distributed import fsdp
from torch.nn.parallel import DistributedDataParallel

import tapconv
from problems import make_sites
from tapconv import nn
from tapconv.compat.spconv import pytorch as spconv

STEPS = 3  # DDP treats the first two steps specially.
DELAYED = "delay_all_reduce_named_params"  # DDP offers it only in float32.


def make_model(library, dtype):
    torch.manual_seed(0)
    if library == "native":
        layers = nn.SubmanifoldConv3d(4, 6, 3), nn.SparseConv3d(6, 6, 2, 2), nn.SubmanifoldConv3d(6, 2, 1)
        return nn.Sequential(layers[0], torch.nn.Tanh(), *layers[1:]).to(dtype)
    layers = spconv.SubMConv3d(4, 6, 3, indice_key="a"), spconv.SparseConv3d(6, 6, 2, 2, indice_key="b")
    return spconv.SparseSequential(layers[0], torch.nn.Tanh(), layers[1], spconv.SparseInverseConv3d(6, 2, 2, "b")).to(
        dtype
    )


def loss(model, library, rank, step, dtype):
    rows = 0 if (rank, step) == (1, 1) else 60 + 30 * rank
    coords, grid = make_sites(90, seed=2 * step + rank)
    features = torch.randn(rows, 4, generator=torch.Generator().manual_seed(rank)).to(dtype)
    kind = tapconv.SparseTensor if library == "native" else spconv.SparseConvTensor
    return model(kind(features, coords[:rows], grid, 2)).features.square().sum()


def ddp(**options):
    return functools.partial(DistributedDataParallel, **options)


def with_delayed_reduction(model):
    named = list(model.named_parameters())
    return DistributedDataParallel(model, delay_all_reduce_named_params=named[2:], param_to_hook_all_reduce=named[0][1])


def sharded(model, each_layer=False, **options):
    mesh = distributed.device_mesh.init_device_mesh("cpu", (2,))
    for layer in [*(layer for layer in model if each_layer and hasattr(layer, "weight")), model]:
        fsdp.fully_shard(layer, mesh=mesh, **options)
    return model


def with_cast_inputs(model):
    return sharded(model, each_layer=True, mp_policy=fsdp.MixedPrecisionPolicy(param_dtype=torch.float64))


def reloaded(model):
    state = sharded(model).state_dict()
    model.load_state_dict({key: value.clone() for key, value in state.items()})
    return model


WRAPPERS = {
    "ddp": ddp(),
    "static_graph": ddp(static_graph=True),
    "find_unused_parameters": ddp(find_unused_parameters=True),
    "static_graph and find_unused_parameters": ddp(static_graph=True, find_unused_parameters=True),
    "gradient_as_bucket_view": ddp(gradient_as_bucket_view=True),
    "small buckets": ddp(bucket_cap_mb=1e-4),
    DELAYED: with_delayed_reduction,
}
if hasattr(fsdp, "fully_shard"):
    WRAPPERS |= {
        "fully_shard": sharded,
        "fully_shard on each layer": functools.partial(sharded, each_layer=True),
        "fully_shard without resharding": functools.partial(sharded, each_layer=True, reshard_after_forward=False),
        "fully_shard with cast inputs": with_cast_inputs,
        "fully_shard reloaded": reloaded,
    }
CASES = list(itertools.product(["native", "spconv"], WRAPPERS))


def gradients(model, step_loss):
    steps = []
    for step in range(STEPS):
        model.zero_grad()
        step_loss(step).backward()
        if distributed.is_initialized():  # DDP starts a delayed reduction, but never waits for it.
            distributed.barrier()
        grads = (parameter.grad for parameter in model.parameters())
        steps.append([grad.full_tensor() if hasattr(grad, "full_tensor") else grad.clone() for grad in grads])
    return steps


def run_rank(rank, folder):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    timeout = datetime.timedelta(seconds=120)
    distributed.init_process_group("gloo", f"file://{folder / 'store'}", timeout, world_size=2, rank=rank)
    results = {}
    for library, name in CASES:
        model = WRAPPERS[name](make_model(library, torch.float32 if name == DELAYED else torch.float64))
        dtype = torch.float32 if name == DELAYED or "cast" in name else torch.float64
        results[library, name] = gradients(model, functools.partial(loss, model, library, rank, dtype=dtype))
    torch.save(results, folder / f"{rank}.pt")
    distributed.destroy_process_group()


def one_processs_gradients(library):
    model = make_model(library, torch.float64)
    return gradients(model, lambda step: sum(loss(model, library, rank, step, torch.float64) for rank in range(2)) / 2)


def test_two_ranks_give_one_processs_gradients(tmp_path):
    torch.multiprocessing.spawn(run_rank, (tmp_path,), nprocs=2)
    ranks = [torch.load(tmp_path / f"{rank}.pt") for rank in range(2)]
    expected = {library: one_processs_gradients(library) for library in ("native", "spconv")}
    assert all(grad.any() for steps in expected.values() for step in steps for grad in step)
    for results, (library, name) in itertools.product(ranks, CASES):
        tolerance = 1e-5 if name == DELAYED else 1e-11
        torch.testing.assert_close(
            {name: results[library, name]}, {name: expected[library]}, rtol=tolerance, atol=tolerance, check_dtype=False
        )
