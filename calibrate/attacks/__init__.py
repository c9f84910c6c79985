"""Attacks: the catalogue that users name, and the mixture that calibration trains on."""
