"""Works out which shard this process is, from --shard and from `accelerate launch` or torchrun."""

import os
from pathlib import Path

from attnprobe.cli.output import say
from attnprobe_harness.errors import InputError
from attnprobe_harness.store.shards import Shard

RANK_VARIABLES = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")
GROUP_PREFIXES = (
    "MASTER_",
    "TORCHELASTIC_",
    "GROUP_RANK",
    "GROUP_WORLD_SIZE",
    "ROLE_RANK",
    "ROLE_WORLD_SIZE",
)


def is_launched() -> bool:
    return all(os.environ.get(name, "").isdecimal() for name in RANK_VARIABLES)


def claim_shard(option: str | None) -> Shard | None:
    """Call it before anything touches CUDA. Under a launcher, the ranks divide the share that --shard names."""
    shard = Shard.parse(option) if option else None
    if not is_launched():
        return shard
    rank, ranks, local_rank, local_ranks = (int(os.environ[name]) for name in RANK_VARIABLES)
    # The ranks share nothing. Seeing these, transformers and vLLM would try to join the launcher's group.
    for name in [name for name in os.environ if name in RANK_VARIABLES or name.startswith(GROUP_PREFIXES)]:
        del os.environ[name]
    if ranks == 1:
        return shard
    _keep_own_gpus(local_rank, local_ranks)
    return Shard(shard.index * ranks + rank, shard.count * ranks) if shard else Shard(rank, ranks)


def _keep_own_gpus(local_rank: int, local_ranks: int) -> None:
    import torch

    count = torch.cuda.device_count()  # read through NVML, so CUDA has not started yet
    if not count:
        return
    if count < local_ranks:
        raise InputError(f"This node has {count} GPUs for {local_ranks} processes. Lower --num_processes.")
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    names, each = visible.split(",") if visible else [*map(str, range(count))], count // local_ranks
    os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(names[local_rank * each : (local_rank + 1) * each])


def say_shard_ended(shard: Shard, folder: Path) -> None:
    say(f"Shard {shard} has ended. When all have: attnprobe merge {folder}")
