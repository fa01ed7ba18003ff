"""Presents results to a reader, as tables for the terminal and as an HTML report.

`timing` and `paper` give the speed comparison that the demo and the benchmarks show. `report`
imports matplotlib, which is slow, so nothing is imported here.
"""
