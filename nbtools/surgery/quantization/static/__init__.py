"""Static quantization: measure the activations, find the node units, and write them in QDQ form."""
