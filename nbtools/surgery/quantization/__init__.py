"""Lossy surgeries, which trade accuracy for size or speed: quantization and float16 conversion."""
