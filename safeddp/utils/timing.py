"""The library's timing constants, together because several depend on each other. Seconds, unless named otherwise."""

# The defaults of the options with these names.
TIMEOUT = 3600  # validation or a cache fill on one rank may keep the others waiting for long
WARN_AFTER = 120
JOIN_TIMEOUT = 600  # nodes start minutes apart when they import from a shared file system
LOST_AFTER = 30

# When a collective times out. The monitor comes first, since torch's error does not name the late rank.
LAST_RESORT = 6  # after `timeout`, a rank reports its own stall if rank 0's verdict has not come
TORCH_TIMEOUT_MARGIN = 10  # after `timeout`, torch gives up

# The monitor, which looks at the ranks once a tick.
TICK = 0.2
POSTS_PER_SECOND = 1000  # of all ranks together; a large job's tick is longer, to spare rank 0
DEADLOCK_TICKS = 2  # for which a deadlock must last, so that no rank's state is out of date
UNRECORDED_TICKS = 5  # without a new collective, before torch's flight recorder is read
ANSWER_TICKS = 10  # for the ranks to send rank 0 the details of a collective
QUIET_TICKS = 5  # without a heartbeat, before a rank's liveness socket is probed
BUSY_PROBE_INTERVAL = 5  # a rank that holds the GIL accepts no connection, so probes pile up in its backlog
STACK_LEAD = 1.0  # by which a rank publishes its stack before another reports it
FLIGHT_RECORDER_INTERVAL = 1.0  # each reading takes milliseconds
SUSPENDED = 5  # a longer gap between two looks means that the job was stopped, as by Ctrl-Z
RECORD_SETTLE = 0.1  # for a half-written record, and for the other ranks to add theirs to the report
STORE_CONNECT = 10  # a reachable store accepts at once
STORE_RECONNECT = 5
STORE_REQUEST = 30 * 24 * 3600  # never: heartbeats decide when a rank is lost

# Rendezvous.
JOIN_NOTICE = 30  # earlier than warn_after, since a wrong address is the usual cause
JOIN_RETRY = 10  # for a port on which something other than a store answered
JOIN_STORE_REQUEST = 60

# Ending a job.
POLL = 0.05  # a death is polled for: forked workers keep a dead rank's pipes open, and old kernels have no pidfd
BLAME_GRACE = 0.5  # a dying rank's sockets close a moment before the kernel reports its death
REPORT_GRACE = 1  # for the reporting rank to print: torchrun and mpirun kill it as soon as another exits
ANNOUNCE_CONNECT = 2  # a failing rank must not wait long for a store behind a cut link
ERROR_LINGER = 0.5  # for other nodes to read a rendezvous error, before the store's process ends
KILL_WAIT = 10  # for a failed rank to be killed by its supervisor, and for a killed one to release its GPU
REQUEUE_GRACE = 20  # for a save after SIGTERM, before submitit requeues: SLURM's SIGKILL comes after 30 by default
NCCL_IDLE_WAIT = 2  # for calls that were queued just before an exception
CAUSE_WAIT = 4  # beyond the ticks that a loss takes to be found, for a rank that lost a peer to learn why
THREAD_JOIN = 2  # a thread that takes longer hangs on a store that cannot be reached

# The checks, whose notes rank 0 compares.
NOTE_GRACE = 5  # for the other ranks' notes on the same thing, before those that have come are compared
LAST_NOTES_WAIT = 60  # by which another rank may end later than rank 0, and still have its last notes compared
LAST_CALL = 1  # the wait at exit when no comparison is pending

# Slow and stuck jobs.
FIGURES_INTERVAL = 10  # between two reports of a rank's times
SAMPLE_INTERVAL = 0.02  # between two looks at the training thread's line, under profile
ADVICE_AFTER = 300  # by which a slow start no longer decides the shares
STALL_PATIENCE = 10  # times warn_after, for what may rightly stand at one line for long, such as a save
WORKER_ANSWER_WAIT = 1  # for a loader worker's stack
DEBUGGER_STEP = 1  # for which a rank that steps keeps the terminal

# Output.
LINE_WAIT = 0.5  # for the end of a line, before its start is shown
OUTPUT_LOCK_WAIT = 1  # a rank that holds the lock for longer is frozen, or its output is blocked

# DataLoader workers.
WORKER_SHUTDOWN_WAIT = 0.2  # idle workers are gone by then; busy ones are left to finish in the background
WORKER_CHECK_INTERVAL = 0.5  # torch looks for dead workers only every 5 s
WORKER_TERMINATE_WAIT = 1  # a worker that takes longer is inside C code, where no Python handler runs
UPDATE_INTERVAL_PER_TENSOR = 2e-5  # between looks for in-place changes of a dataset, which then cost under 1%

# Checkpoints.
UNWATCHED_SAVE_WAIT = 30  # for rank 0 to begin a save, where no session can tell that it went on without
FILE_CLOCK_RESOLUTION = 2  # some file systems round a file's time
ABANDONED_FILE_AGE = 600  # a temporary file that nobody has written to for this long is from a killed save

# Rehearsals.
PEER_LOADER_WAIT = 2  # for the other ranks to make the same loader, so that the longer pass stays the longer
STRAGGLER_WAIT = 10  # after one node has failed; the others usually hear of it, and end by themselves
