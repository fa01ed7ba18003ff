"""The device code.

`S` is always a `Tiling`, known at compile time. A tile starts at row `top` and column `left`, and
may run past n. A name that ends in `_at` is a pointer.

Registers are scarce. So addresses are a scalar plus a constant range, masks that few tiles need sit
behind a branch, and outer loops keep the compiler from hoisting either (`disable_licm`).

Beware that assigning a Python float to a variable rounds it to float32.
"""
