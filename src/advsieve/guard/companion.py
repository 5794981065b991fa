"""A robust network that overrules the classifier wherever it is sure, after MixedNUTS (Bai et al. 2024)."""

import math

import torch
from torch import Tensor, nn

from advsieve.errors import InputError
from advsieve.nets.adapter import labels_in, lead_in, logits_in_batches


class Companion(nn.Module):
    """It is sure where its best logit is more than `lead` above the next."""

    def __init__(self, network: nn.Module, lead: float) -> None:
        super().__init__()
        if not 0 <= lead < math.inf:
            raise InputError(f"A companion's lead must be finite and not negative, not {lead}.")
        self.network, self.lead = network, lead

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """Its labels, and where it is sure of them."""
        logits = logits_in_batches(self.network, images)
        return labels_in(logits), self.is_sure(logits)

    def is_sure(self, logits: Tensor) -> Tensor:
        return lead_in(logits) > self.lead


def least_lead(logits: Tensor, labels: Tensor, classifier_right: Tensor, give_up: float) -> float:
    """The least lead at which a companion with these logits costs at most `give_up` of the accuracy."""
    leads, order = lead_in(logits).sort(descending=True)
    losses = (classifier_right.long() - (labels_in(logits) == labels).long())[order].cumsum(0)
    # The first k images are the companion's under a lead of the next one's, unless they tie with it.
    following = torch.cat([leads[1:], leads.new_zeros(1)])
    allowed = (losses <= give_up * len(labels) + 1e-9) & (following < leads)
    return float(following[allowed].min() if allowed.any() else leads[0])
