"""Sizing a deployment: latency, throughput and memory by model, threads, batch and arrival rate."""
