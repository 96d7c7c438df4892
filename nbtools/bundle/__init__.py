"""A model as graphs with roles and configs, and its saved form."""
