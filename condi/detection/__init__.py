"""Scores inputs with a trained classifier, and measures how well the scores find outliers.

`detector` has `Detector`, and `scores` the formulas that it uses. `evaluation` tests a detector
with the `metrics`. Those two import scikit-learn, which is slow, so nothing is imported here.
"""
