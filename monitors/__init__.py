"""Device sources, the sampler, the idle check and traces."""
