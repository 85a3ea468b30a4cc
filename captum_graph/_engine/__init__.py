"""What all methods and metrics share: reading inputs, batching, cropping and self-checks."""
