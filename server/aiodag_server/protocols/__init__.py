"""This package puts the APIs that clients already speak in front of the served graphs."""
