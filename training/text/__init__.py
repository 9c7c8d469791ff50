"""What every family learns from its captions before any weights: a tokenizer, and phrases for drafts."""
