"""This package launches actors on Ray. Only functions import it, so that `import aiodag` does not load Ray."""
