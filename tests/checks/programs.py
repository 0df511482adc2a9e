"""Parts of small training programs, and ways to read what the checks say of them."""

import linecache

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import safeddp

WRAPS = {"prepare": safeddp.prepare, "stock": DistributedDataParallel}


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder, self.head = nn.Linear(4, 4), nn.Linear(4, 1)

    def forward(self, x):
        return self.head(self.encoder(x).tanh())


def rank():
    return safeddp.context().rank


def batch(step, device=None):
    return torch.randn(4, 4, generator=torch.Generator().manual_seed(100 * step + rank())).to(device)


def loss_of(forward, x):
    return (forward(x) - x[:, :1]).square().mean()


def sgd(*modules, **options):
    return torch.optim.SGD([each for module in modules for each in module.parameters()], 0.05, **options)


def train(forward, optimizer, batches=6):
    for x in map(batch, range(batches)) if isinstance(batches, int) else batches:
        optimizer.zero_grad()
        loss_of(forward, x).backward()
        optimizer.step()


def weights(*modules):
    return torch.cat([each.detach().flatten() for module in modules for each in module.parameters()])


def only(pool, name):
    """Return the job's one finding."""
    assert [each.name for each in pool.findings] == [name], pool.findings
    return pool.findings[0]


def code_at(finding):
    return linecache.getline(*finding.line[:2]).strip()
