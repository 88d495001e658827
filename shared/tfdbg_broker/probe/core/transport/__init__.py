"""The probe's connection to the broker."""
