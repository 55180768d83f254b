"""The APIs that clients already speak, in front of the served graphs."""
