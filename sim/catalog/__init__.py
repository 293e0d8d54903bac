"""Published facts as data: provider rules, prices, GPUs and models."""
