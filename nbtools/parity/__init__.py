"""Compare ONNX graphs with PyTorch or with each other, and find the cause of a difference.

`text/`, `forward/` and `files.py` compare the samples. `checking.py` goes on to the test cases of `cases/`, and
`verdict.py` words the result. `locate/` finds a faulty module, and `sensitivity/` ranks modules by the error of a lossy
step. Only the modules that run PyTorch import torch.
"""
