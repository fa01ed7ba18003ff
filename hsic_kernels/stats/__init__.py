"""Tests of independence, and their null distributions."""
