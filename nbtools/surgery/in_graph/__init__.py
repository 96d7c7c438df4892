"""The surgeries that put a whole generation (encoder, decoder and search) into a single ONNX file.

`loop/` builds the search from standard operators, and `search_op/` builds on ONNX Runtime's search operators. The
modules beside them are shared. What is specific to one model comes in through `hooks.SingleFileHooks`.
"""
