"""Imported into a sweep, this puts `batch_rules.vmap` in the place of `torch.func.vmap`."""

import torch

import batch_rules

torch.func.vmap = batch_rules.vmap
