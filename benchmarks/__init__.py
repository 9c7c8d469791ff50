"""Latency and memory, measured beside the peers."""
