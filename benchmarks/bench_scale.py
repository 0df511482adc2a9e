"""What watching a job across nodes costs as it grows, up to 1,024 simulated ranks.

Each simulated rank posts a real status to a real store over its own connection, and reads its reply. Rank 0's part is
the code that runs in a job. The ranks make 100 collectives a second, and are up to three apart.
"""

import resource
import statistics
import time
from datetime import timedelta

import timing  # noqa: F401  # for its environment

from safeddp.diagnostics.desync.remote.client import post_replies, read_statuses
from safeddp.diagnostics.desync.remote.coordinator import Coordinator
from safeddp.diagnostics.desync.remote.status import OVERLAP, Progress, Status
from safeddp.diagnostics.desync.remote.store import NOTHING, VERDICT, StatusStore
from safeddp.system import network

RATE, ROUNDS, TIMEOUTS = 100, 9, timedelta(seconds=30)


def status(rank, beat, per_round, wrong):
    count = beat * per_round + rank % 4
    start = max(0, count - 2 * per_round - OVERLAP)  # a reply is a round old when it is read
    digests = [(index % 50 + 1 + (wrong and index == count - 5)).to_bytes(4, "big") for index in range(start, count)]
    return Status(beat, rank // 8 * 8, {1: Progress(0, True, count, b"".join(digests))})


def measure(size):
    server = network.serve_store(network.LOOPBACK, 0, TIMEOUTS)
    where = StatusStore(network.LOOPBACK, server.port, "job", size)
    stores = [where.connect(TIMEOUTS) for _ in range(size)]
    stores[0].set(VERDICT, NOTHING)
    coordinator, times, traffic = Coordinator(where.tick, 120, lambda: 3600, print), [], []
    for beat in range(1, ROUNDS + 2):
        sent = 0
        for rank, store in enumerate(stores):
            own = status(rank, beat, round(RATE * where.tick), wrong=beat > ROUNDS and rank == size - 1)
            text = own._replace(groups={1: own.groups[1]._replace(size=size)}).dumps()
            store.set(f"status/{rank}", text)
            store.check([VERDICT])
            sent += len(text)
        start = time.process_time(), time.perf_counter()  # the store's own thread is in this process too
        statuses = read_statuses(stores[0], size)
        coordinator.look(statuses, beat * where.tick)
        post_replies(stores[0], coordinator, statuses, None)
        stores[0].check([VERDICT])
        times.append((time.process_time() - start[0], time.perf_counter() - start[1]))
        traffic.append(
            sent + sum(len(b"".join(store.multi_get([f"reply/{rank}", VERDICT]))) for rank, store in enumerate(stores))
        )
        assert (coordinator.question is not None) == (
            beat > ROUNDS
        )  # the one wrong collective is found, and nothing else
    return where.tick, statistics.median(traffic), *map(statistics.median, zip(*times, strict=True))


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_NOFILE, [resource.getrlimit(resource.RLIMIT_NOFILE)[1]] * 2)
    print("| Ranks | Seconds between rounds | Bytes per rank and second | Rank 0's round, ms | Its share of a core |")
    for size in (16, 128, 1024):
        tick, sent, cpu, wall = measure(size)
        print(f"| {size} | {tick:.1f} | {sent / size / tick:.0f} | {1000 * wall:.1f} | {cpu / tick:.1%} |", flush=True)
