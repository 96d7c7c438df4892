"""Export a tiny model of every architecture in transformers, and judge it against PyTorch. See docs/sweep.md."""
