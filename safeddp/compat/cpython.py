"""CPython's private names. No torch here, since the command line needs some before a script may import that."""

from safeddp.compat.private import Private

LAUNCH, COMMAND, REHEARSAL = "launch", "safeddp run", "safeddp rehearse"

thread_bootstrap = Private("threading:Thread._bootstrap_inner", "thread_gpu", "desync_monitor", REHEARSAL)
popen = Private("multiprocessing.process:BaseProcess._popen", "worker_signals")
preloaded_modules = Private("multiprocessing.forkserver:_forkserver._preload_modules", "worker_signals")
process_config = Private("multiprocessing.process:BaseProcess._config", LAUNCH)
tracker_fd = Private("multiprocessing.resource_tracker:_resource_tracker._fd", LAUNCH)
reducers = Private("multiprocessing.reduction:ForkingPickler._extra_reducers", LAUNCH)
interpreter_flags = Private("subprocess:_args_from_interpreter_flags", LAUNCH)
run_module_as_main = Private("runpy:_run_module_as_main", COMMAND)  # what python -m itself calls
parser_options = Private("argparse:ArgumentParser._option_string_actions", COMMAND)
