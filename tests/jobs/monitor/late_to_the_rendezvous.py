"""Two ranks, of which the second is only started once the file `go` is there: late_to_the_rendezvous.py PORT"""

import multiprocessing
import os
import sys
import time

import torch.distributed as dist


def join_group(rank, port):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", init_method=f"tcp://127.0.0.1:{port}", rank=rank, world_size=2)
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    context = multiprocessing.get_context("fork")
    ranks = [context.Process(target=join_group, args=(rank, sys.argv[1])) for rank in range(2)]
    ranks[0].start()
    while not os.path.exists("go"):
        time.sleep(0.05)
    ranks[1].start()
    for process in ranks:
        process.join()
    sys.exit(any(process.exitcode for process in ranks))
