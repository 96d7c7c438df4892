"""Find the first module whose output differs from PyTorch's."""
