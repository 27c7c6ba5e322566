"""Usage: training_worker.py FOLDER

Saves one model from four real ranks, in each of the ways that torch offers, and once whole. It also
saves the model that is in FOLDER/llama as a distributed checkpoint.
"""

import multiprocessing
import os
import sys
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file
from torch import nn
from torch.distributed._shard import _shard_tensor
from torch.distributed._shard.sharding_spec import ChunkShardingSpec
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

RANKS = 4


def build() -> nn.Module:
    """No size divides by four, and one is smaller, so that shards are uneven or empty."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(7, 10), nn.Linear(10, 5), nn.Linear(5, 1), nn.Conv1d(3, 6, 2))
    model.register_buffer("steps", torch.tensor(12))
    return model


def save_per_rank(state: object, folder: Path, name: str) -> None:
    folder.mkdir(exist_ok=True)
    torch.save(state, folder / name.format(dist.get_rank()))


def save_fsdp(out: Path) -> None:
    model = build()
    fully_shard(model, mesh=init_device_mesh("cpu", (RANKS,)))
    weights, optimizer = get_state_dict(model, torch.optim.Adam(model.parameters()))
    dcp.save({"app": {"model": weights, "optim": optimizer}}, checkpoint_id=out / "dcp-app")
    dcp.save({**weights, "optimizer": optimizer, "epoch": 3}, checkpoint_id=out / "dcp-flat")
    dcp.save({"model": weights}, checkpoint_id=out / "dcp-accelerate" / "pytorch_model_fsdp_0")
    dcp.save(weights, checkpoint_id=out / "dcp-apart", use_collectives=False)
    parts = {name: 1 + number % 2 for number, name in enumerate(weights)}
    writer = dcp.HuggingFaceStorageWriter(str(out / "dcp-safetensors"), parts, save_distributed=True)
    dcp.save(weights, storage_writer=writer)
    save_per_rank({f"_orig_mod.{name}": it for name, it in weights.items()}, out / "compiled", "rank{}.pt")
    step = 900 if dist.get_rank() == 2 else 1000
    save_per_rank({"model": weights, "step": step}, out / "mixed-steps", "rank{}.pt")
    save_per_rank(weights | {"experts": torch.rand(2, 2) + dist.get_rank()}, out / "experts", "rank{}.pt")
    save_per_rank(weights, out / "verl", "model_world_size_4_rank_{}.pt")
    save_per_rank(optimizer, out / "verl", "optim_world_size_4_rank_{}.pt")
    save_per_rank({"model": weights, "optimizer": optimizer}, out / "nested", "shard_{:03}.pth")


def save_two_axes(out: Path) -> None:
    mesh: Any = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    model = build()
    parallelize_module(model, mesh["tp"], {"0": ColwiseParallel(), "1": RowwiseParallel()})
    fully_shard(model, mesh=mesh["dp"])
    save_per_rank(model.state_dict(), out / "fsdp-over-tp", "rank{}.pt")
    dcp.save(model.state_dict(), checkpoint_id=out / "dcp-fsdp-over-tp")

    grid = build().state_dict()
    for name, placements in {
        "0.weight": [Shard(1), Shard(0)],
        "1.weight": [Shard(1), Shard(1)],
        "3.weight": [Replicate(), Shard(2)],
    }.items():
        grid[name] = distribute_tensor(grid[name], mesh, placements)
    save_per_rank(grid, out / "grid", "model-rank-{}.bin")

    grid["sum"] = DTensor.from_local(torch.ones(2), mesh, [Partial(), Replicate()])
    grid["running_mean"] = torch.full((3,), float(dist.get_rank()))
    save_per_rank(grid, out / "doubtful", "rank{}.pt")


def save_sharded_tensors(out: Path) -> None:
    state: dict[str, Any] = build().state_dict()
    places: Any = [f"rank:{rank}/cpu" for rank in range(RANKS)]
    for name, axis in {"0.weight": 0, "1.weight": 1}.items():
        state[name] = _shard_tensor(state[name], ChunkShardingSpec(dim=axis, placements=places))
    save_per_rank(state, out / "sharded-tensor", "pytorch_model_fsdp_rank{}.bin")


def save_llama(out: Path) -> None:
    mesh = init_device_mesh("cpu", (RANKS,))
    weights = load_file(out / "llama" / "model.safetensors")
    shards = {name: distribute_tensor(value, mesh, [Shard(-1)]) for name, value in weights.items()}
    dcp.save({"model": shards}, checkpoint_id=out / "dcp-llama")
    save_per_rank(shards, out / "verl-llama", "model_world_size_4_rank_{}.pt")


def run(rank: int, out: Path) -> None:
    dist.init_process_group("gloo", f"file://{out}/rendezvous", rank=rank, world_size=RANKS)
    save_fsdp(out)
    save_two_axes(out)
    save_sharded_tensors(out)
    save_llama(out)
    dist.barrier()
    dist.destroy_process_group()


def main() -> None:
    out = Path(sys.argv[1])
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    torch.save(build().state_dict(), out / "whole.pt")
    # An optimizer imports much on first use, which the ranks need not each do again.
    torch.optim.Adam(build().parameters())
    fork = multiprocessing.get_context("fork")
    ranks = [fork.Process(target=run, args=(rank, out), daemon=True) for rank in range(RANKS)]
    for process in ranks:
        process.start()
    for process in ranks:
        process.join()
        assert process.exitcode == 0


if __name__ == "__main__":
    main()
