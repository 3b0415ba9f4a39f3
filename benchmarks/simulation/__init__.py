"""A simulated model and judge, around the real loop, prompts, patcher and store. Nothing here is measured."""

from simulation.running import MODEL, Simulation, complete
from simulation.world import USEFUL, VALLEY, World, tricks_of

__all__ = ["MODEL", "USEFUL", "VALLEY", "Simulation", "World", "complete", "tricks_of"]
