"""ReLU networks: realisations, Lipschitz constants, covering numbers and sample sizes."""

from kolmoverify.networks.constructions import average_over_flows, capped_put, clipping
from kolmoverify.networks.covering import (
    log_covering,
    log_slides_covering,
    nearest_in_net,
    net,
    packing,
)
from kolmoverify.networks.lipschitz import (
    Witness,
    extremal_pair,
    input_lipschitz,
    log_lipschitz,
    log_slides_lipschitz,
    search_lipschitz,
)
from kolmoverify.networks.realisation import Network, NetworkClass, parameter_count
from kolmoverify.networks.samples import (
    bernstein_samples,
    bernstein_tail,
    chebyshev_samples,
    chebyshev_tail,
    clipped_erm_samples,
    cucker_smale_samples,
    hoeffding_samples,
    hoeffding_tail,
    kolmogorov_samples,
    sample_sizes,
)

__all__ = [
    "Network",
    "NetworkClass",
    "Witness",
    "average_over_flows",
    "bernstein_samples",
    "bernstein_tail",
    "capped_put",
    "chebyshev_samples",
    "chebyshev_tail",
    "clipped_erm_samples",
    "clipping",
    "cucker_smale_samples",
    "extremal_pair",
    "hoeffding_samples",
    "hoeffding_tail",
    "input_lipschitz",
    "kolmogorov_samples",
    "log_covering",
    "log_lipschitz",
    "log_slides_covering",
    "log_slides_lipschitz",
    "nearest_in_net",
    "net",
    "packing",
    "parameter_count",
    "sample_sizes",
    "search_lipschitz",
]
