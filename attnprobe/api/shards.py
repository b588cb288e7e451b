"""Works out which shard this process is, from --shard and from `accelerate launch` or torchrun, and where it writes.

A shard is one process's share of a run's trials. Each has its own store, and `attnprobe merge` joins them.
"""

import os
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path

from attnprobe_harness.errors import InputError
from attnprobe_harness.store.folder import RunFolder
from attnprobe_harness.store.shards import Shard, open_shard

RANK_VARIABLES = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")
# A launcher's other environment variables start with these.
PROCESS_GROUP_PREFIXES = (
    "MASTER_",
    "TORCHELASTIC_",
    "GROUP_RANK",
    "GROUP_WORLD_SIZE",
    "ROLE_RANK",
    "ROLE_WORLD_SIZE",
)


def is_under_launcher() -> bool:
    """Return whether a launcher started this process. Ask before `claim_shard`, which removes the signs of one."""
    return all(os.environ.get(name, "").isdecimal() for name in RANK_VARIABLES)


def claim_shard(option: str | None) -> Shard | None:
    """Return this process's shard, or None if it does all of the work, and hide the other ranks' GPUs.

    Call this before anything touches CUDA. Under a launcher, the ranks divide the share that --shard names.
    """
    shard = Shard.parse(option) if option else None
    if not is_under_launcher():
        return shard
    rank, world_size, local_rank, local_world_size = (int(os.environ[name]) for name in RANK_VARIABLES)
    # The ranks share nothing. Seeing these variables, transformers and vLLM would try to join the launcher's group.
    for name in list(os.environ):
        if name in RANK_VARIABLES or name.startswith(PROCESS_GROUP_PREFIXES):
            del os.environ[name]
    if world_size == 1:
        return shard
    _restrict_visible_gpus(local_rank, local_world_size)
    if shard is None:
        return Shard(rank, world_size)
    return Shard(shard.index * world_size + rank, shard.count * world_size)


def _restrict_visible_gpus(local_rank: int, local_world_size: int) -> None:
    """Leave only this rank's equal share of the node's GPUs visible."""
    import torch

    gpu_count = torch.cuda.device_count()  # This is read through NVML, so CUDA has not started yet.
    if not gpu_count:
        return
    if gpu_count < local_world_size:
        raise InputError(
            f"This node has {gpu_count} GPUs for {local_world_size} processes. Lower --num_processes."
        )
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    devices = visible.split(",") if visible else [str(index) for index in range(gpu_count)]
    per_rank = gpu_count // local_world_size
    os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(
        devices[local_rank * per_rank : (local_rank + 1) * per_rank]
    )


def open_destination(folder: Path, run: RunFolder, shard: Shard | None) -> AbstractContextManager[RunFolder]:
    """Open the store that new trials go to: the shard's own, or else `run`, which is open on the folder."""
    return open_shard(folder, shard) if shard else nullcontext(run)
