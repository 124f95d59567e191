"""Matplotlib plots of a model, and the HTML report that embeds them."""
