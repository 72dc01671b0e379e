"""The architectures that zoo.yaml names. Editing this file converts their models again."""

import torch
from torch import nn


class Ranker(nn.Module):
    def __init__(self, features: int, width: int, scores: int) -> None:
        super().__init__()
        self.hidden = nn.Linear(features, width)
        self.head = nn.Linear(width, scores)

    def forward(self, features: torch.Tensor) -> dict[str, torch.Tensor]:
        return {"scores": self.head(torch.relu(self.hidden(features)))}
