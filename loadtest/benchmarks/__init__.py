"""Benchmarks of aiodag beside its peers. `make bench` runs them."""
