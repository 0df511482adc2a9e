"""`launch` in one real Jupyter kernel."""

import re

import psutil
import pytest

from tests.helpers import ROOT, alive, wait_until

nbformat = pytest.importorskip("nbformat")
manager = pytest.importorskip("jupyter_client.manager")


class Kernel:
    def __init__(self, folder):
        self.manager, self.client = manager.start_new_kernel(startup_timeout=100, cwd=str(folder))
        self.process = psutil.Process(self.manager.provisioner.pid)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.client.stop_channels()
        self.manager.shutdown_kernel(now=True)

    def run(self, code, on_text=lambda text: None):
        """Return all that the cell shows, as text."""
        shown = []

        def note(message):
            content = message["content"]
            if message["msg_type"] == "error":
                shown.append(f"{content['ename']}: {content['evalue']}")
            shown.append(content.get("text", "") + " ".join(content.get("data", ())))
            on_text(shown[-1])

        self.client.execute_interactive(code, output_hook=note, timeout=150, stop_on_error=False)
        return "".join(shown)


@pytest.fixture(scope="module")
def kernel(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", str(ROOT))
        started = Kernel(tmp_path_factory.mktemp("kernel"))
    with started:
        # A fork after this would hang in OpenMP.
        assert started.run("import torch, safeddp; torch.set_num_threads(2); torch.ones(2000, 2000).exp().sum();") == ""
        yield started


@pytest.mark.slow
def test_the_tutorial(kernel):
    cells = nbformat.read(ROOT / "tutorials/notebook.ipynb", 4).cells
    shown = "\n".join(kernel.run(cell.source) for cell in cells if cell.cell_type == "code")
    assert "Error" not in shown, shown
    for text in ("SyncBatchNorm2d (2, 1, 32, 32)", "rank 0 trains", "rank 1 trains", "epochs: 100%", "image/png"):
        assert text in shown
    assert float(re.search(r"Validation Dice ([\d.]+)", shown)[1]) > 0.8


DEFINITIONS = """
import collections, io, os, time
Pair = collections.namedtuple("Pair", "value square")

class Squares(torch.utils.data.Dataset):
    def __len__(self):
        return 3

    def __getitem__(self, index):
        return Pair(index, index**2)

class Network(torch.nn.Linear):
    pass

def load(rank):
    options = {"num_workers": 1, "multiprocessing_context": ["fork", "spawn"][rank]}
    (batch,) = torch.utils.data.DataLoader(Squares(), 3, **options)
    model = safeddp.unwrap(safeddp.prepare(Network(1, 1)))
    torch.save(model, io.BytesIO())
    return batch, model, torch.full([50_000_000], rank + 1.0)

def hang(rank):
    for _ in torch.utils.data.DataLoader(range(9), num_workers=1):
        torch.distributed.barrier()
        print("waiting")
        time.sleep(600)

def fail(rank):
    raise ValueError("bad " + "scan")
"""


def test_a_cells_classes_reach_loader_workers_and_large_results_come_back(kernel):
    assert kernel.run(DEFINITIONS) == ""
    code = """
for batch, model, large in safeddp.launch(load, nprocs=2):
    print(type(batch) is Pair, batch.square.tolist(), isinstance(model, Network), int(large.double().sum()))
"""
    assert kernel.run(code).endswith("True [0, 1, 4] True 50000000\nTrue [0, 1, 4] True 100000000\n")


def test_output_is_live_and_an_interrupt_ends_the_ranks_but_not_the_kernel(kernel):
    kernel.run(DEFINITIONS)
    family = []

    def interrupt(text):
        if "waiting" in text and not family:
            family.extend(each.pid for each in kernel.process.children(recursive=True))
            kernel.manager.interrupt_kernel()

    assert "KeyboardInterrupt" in kernel.run("safeddp.launch(hang, nprocs=2)", interrupt)
    assert len(family) >= 4
    wait_until(lambda: not alive(family), limit=5)
    shown = kernel.run("safeddp.launch(fail)")
    assert "WorkerError: Rank 0 raised ValueError" in shown
    assert 'raise ValueError("bad " + "scan")' in shown  # the cell's own line
