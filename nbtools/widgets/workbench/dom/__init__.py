"""A small virtual DOM: Python builds a tree of elements, and one ipywidget mirrors it in the browser."""
