"""Text generation: transformers' own `generate`, with each forward pass run on ONNX Runtime.

A `Generator` validates a call into a `Request`, runs `generate` on a `GenerationAdapter` (a transformers model with no
weights), and returns a `Generation`. The search is transformers' loop, the faster one in `search/`, continuous
batching, or a search inside the graph.
"""
