"""The device code.

`S` is always a `Tiling`, known at compile time. `rows` and `cols` are vectors of row numbers, which
may run past n. A name that ends in `_at` is a pointer. Beware that assigning a Python float to a
variable rounds it to float32.
"""
