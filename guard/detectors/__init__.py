"""The detector contract (`base`), the registry, the public test suite (`testing`), and one file for each method."""
