"""Autograd, `torch.compile` and DTensor."""
