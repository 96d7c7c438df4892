"""Is it still right? Measuring and judging are apart, and only measuring against PyTorch imports torch."""
