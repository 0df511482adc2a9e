import torch
import torchmetrics as tm
from sklearn.metrics import roc_auc_score


def auc(scores, labels):
    return roc_auc_score(labels, scores, multi_class="ovr")


class ListAUROC(tm.Metric):
    """Two list states that are appended per batch, with no reduction."""

    def __init__(self, **options):
        super().__init__(**options)
        self.add_state("scores", [], dist_reduce_fx=None)
        self.add_state("labels", [], dist_reduce_fx=None)

    def update(self, scores, labels):
        self.scores.append(scores)
        self.labels.append(labels)

    def compute(self):
        return torch.tensor(auc(torch.cat(self.scores).cpu(), torch.cat(self.labels).cpu()))
