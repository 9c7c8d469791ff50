"""The texts that a colitis decoder is taught: their wording, their tokens and the regions of their words."""
