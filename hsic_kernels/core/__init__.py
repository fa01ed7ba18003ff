"""What every back end agrees on: the description of a call, its checks, and the mathematics."""
