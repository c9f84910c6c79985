"""The experiments of Aldahdooh et al., rebuilt: python -m benchmarks.review FOLDER"""
