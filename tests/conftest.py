"""Settings for every test: eight CPU devices, quick compilation and repeatable Hypothesis runs."""

import hypothesis
import jax

jax.config.update("jax_num_cpu_devices", 8)
# The arrays here are tiny, so compiling is nearly all of the time.
jax.config.update("jax_disable_most_optimizations", True)

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=25,
    suppress_health_check=[hypothesis.HealthCheck.too_slow],
)
hypothesis.settings.load_profile("seeded")
