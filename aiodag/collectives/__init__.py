"""Collectives and tensor transfers. All modules but the coordinator load torch, so only actors import those."""
