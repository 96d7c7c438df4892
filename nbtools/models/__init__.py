"""One file or folder for each family of models. `registry.py` lists them."""
