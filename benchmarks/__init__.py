"""Measurements of the product through its public interface. See docs/benchmarks.md."""
