"""Passes an infinite value to an operator, from a file that the test gives an awkward name."""

import torch


def call():
    torch.ones(2).clamp(min=float("-inf"))
