"""SSHOp of the FTra-UNet paper, which gives no equations: SMA explores first, and SCA refines later."""

from numpy.random import Generator

from nnunet_meta.samplers.base import Proposal
from nnunet_meta.samplers.population import Population, PopulationSampler
from nnunet_meta.samplers.sca import propose_sca_update
from nnunet_meta.samplers.sma import propose_sma_update


class SSHOSampler(PopulationSampler):
    default_population_size = 10

    def propose_update(self, population: Population, rng: Generator) -> Proposal:
        return (propose_sca_update if rng.random() < population.progress else propose_sma_update)(population, rng)
