"""What `job.py` must leave behind for each scenario, whatever started it."""

import json
import re
import sys
from pathlib import Path

JOB = [sys.executable, Path(__file__).with_name("job.py")]
LINE = r"job.py:\d+ in "
REPORTS = {
    "swapped": rf"DesyncError: the ranks disagree about collective 1\.\n.*all_reduce.*{LINE}swapped.*\n.*broadcast",
    "garbage": r"DesyncError: .*\n +rank 0 +all_reduce +float32\[3\].*\n +ranks? 1\S* +all_reduce +int32\[3\]",
    "sizes": r"DesyncError: .*\n +rank 0 +all_reduce +float32\[3\] .*\n +ranks? 1\S* +all_reduce +float32\[30\]",
    "returns": rf"DesyncError: .*\n +rank 0 +returned\n +ranks? \S+ +barrier +{LINE}returns",
    "deadlock": "DesyncError: the ranks wait for each other in different groups",
    "late": r"(?s)goes on waiting.*DesyncError: rank 0 waited \d s for rank 1 .*in late\n +time.sleep.*timeout of 4 s",
    "stalls": r"(?s)goes on waiting.*DesyncError: collective 2 has not finished.*stack of rank.*in stalls.*NCCL_DEBUG",
    "skips_backward": r"DesyncError: .*\n +rank 0 +all_reduce +float32\[72\].*\n +rank 1 +all_reduce +float32\[1\]",
    "raises": r"(?s)WorkerError: Rank {last} raised ValueError.*in raises.*ValueError: bad scan",
    "abandons": r"(?s)WorkerError: Rank {last} raised ValueError.*in abandons.*ValueError: bad scan",
    "killed": r"WorkerError: (The job lost rank {last} on node\d|Rank {last} was killed)",
}


def logs(folder, scenario):
    return [path.read_text() for path in sorted(folder.glob(f"{scenario}.*.log"))]


def statuses(folder, scenario):
    return [int(path.read_text()) for path in sorted(folder.glob(f"{scenario}.*.status"))]


def check_success(folder, scenario, tasks):
    assert statuses(folder, scenario) == [0] * tasks, logs(folder, scenario)
    assert not re.search(r"Error|Warning|\[[WE]\d", "".join(logs(folder, scenario))), logs(folder, scenario)


def check_healthy(folder, numbers, in_process):
    """`numbers` holds each task's ranks, as rank, local rank, world size and local size."""
    check_success(folder, "healthy", len(numbers))
    found = [json.loads(log.partition("results ")[2]) for log in logs(folder, "healthy")]
    assert [[each["numbers"] for each in results] for _, results in found] == numbers
    assert [results[0]["pid"] == pid for pid, results in found] == in_process
    size = numbers[0][0][2]
    assert {(each["total"], each["steps"]) for _, results in found for each in results} == {(sum(range(size + 1)), 5)}
    return [each for _, results in found for each in results]


def check_report(folder, scenario, tasks, size, copies):
    """All tasks that the fault concerns have ended, and `copies` of them printed the report."""
    found, expected = logs(folder, scenario), REPORTS[scenario].replace("{last}", str(size - 1))
    ended = statuses(folder, scenario)
    assert len(ended) == tasks and all(ended[scenario == "returns" :]), (ended, found)
    assert sum(bool(re.search(expected, log)) for log in found) in copies, found
    assert "Connection closed" not in "".join(found)
