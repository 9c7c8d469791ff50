"""Phantoms, augmentation, losses, recipes and the training loop."""
