"""Background threads that say what is lost when they fail."""

import sys
import threading
import traceback
from collections.abc import Callable

from safeddp.utils.logging import tag


def start_thread(
    name: str, target: Callable[[], object], loss: str, on_failure: Callable[[], object] | None = None
) -> threading.Thread:
    """Start a daemon thread. `loss` completes "The thread has failed, so ..."."""

    def run() -> None:
        try:
            target()
        except Exception:
            heading = f"safeddp: the thread safeddp-{name} of {tag} has failed, so {loss}. Please report this:"
            print(f"{heading}\n{traceback.format_exc()}", end="", file=sys.stderr, flush=True)
            if on_failure is not None:
                on_failure()

    thread = threading.Thread(target=run, name=f"safeddp-{name}", daemon=True)
    thread.start()
    return thread
