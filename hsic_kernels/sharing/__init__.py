"""The global batch of several processes: joining their rows, and sharing out the work on them."""
