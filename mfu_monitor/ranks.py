from mfu_monitor.distributed.internals import rank_and_world_size

__all__ = ["rank_and_world_size"]
