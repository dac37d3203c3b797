"""Sample a regression's posterior with NUTS, one chain on each device."""

import jax
import numpy as np
import numpyro
from numpyro import distributions
from numpyro.infer import MCMC, NUTS

x = np.linspace(0, 1, 40, dtype=np.float32)
y = 2 * x + np.random.default_rng(0).normal(0, 0.1, 40).astype(np.float32)


def model():
    slope = numpyro.sample("slope", distributions.Normal(0, 5))
    noise = numpyro.sample("noise", distributions.HalfNormal(1))
    numpyro.sample("y", distributions.Normal(slope * x, noise), obs=y)


mcmc = MCMC(NUTS(model), num_warmup=100, num_samples=100, num_chains=2)
mcmc.run(jax.random.key(0))
print({name: samples[::40].tolist() for name, samples in mcmc.get_samples().items()})
