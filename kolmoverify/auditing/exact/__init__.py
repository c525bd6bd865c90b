"""The parts of the evidence that needs no sampling. `one_step` and `transition` put them to use."""
