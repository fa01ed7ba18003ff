"""Trains a classifier with one of the methods, and keeps its checkpoint current.

`loop` has `train`, which takes each batch from `batches` and hands it to `trainer` for one step.
`methods` has the loss that each method adds to the cross-entropy.
"""
