"""Simulation and measurement."""

from fanjoin.bench.enforcement import ProviderQuota
from fanjoin.bench.provider import Faults, Latency, SimulatedProvider
from fanjoin.bench.virtual_time import in_virtual_time

__all__ = ["Faults", "Latency", "ProviderQuota", "SimulatedProvider", "in_virtual_time"]
