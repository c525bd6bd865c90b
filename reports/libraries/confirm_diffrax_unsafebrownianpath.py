"""diffrax's UnsafeBrownianPath at late times, with diffrax alone.

Its keys are made from times rounded to float32, so neighbouring steps repeat their increments.
"""

import diffrax
import jax
import numpy as np

jax.config.update("jax_enable_x64", True)
motion = diffrax.UnsafeBrownianPath((10**4,), jax.random.key(0))
first, second = (motion.evaluate(4096 + k * 1e-4, 4096 + (k + 1) * 1e-4) for k in (0, 1))
correlation = np.corrcoef(first, second)[0, 1]
print(f"correlation of two consecutive increments {correlation:.3f}, and it must be 0")
assert correlation > 0.1
