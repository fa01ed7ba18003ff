"""CKA of many layers at once, and over a data set that comes in batches."""
