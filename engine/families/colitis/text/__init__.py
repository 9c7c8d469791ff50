"""The words of colitis captions: writing them from findings, reading findings from them, and formatting."""
