"""CKA of many layers at once, over a data set that comes in batches, and of whole models."""
