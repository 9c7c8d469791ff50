"""The networks in PyTorch, their checkpoints and the PyTorch back end."""
