"""Listeners that write the loss, the gradient norm and the layer ranges to the record."""
