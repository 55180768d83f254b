"""This package launches actors on Ray. Ray is imported only inside functions, so `import aiodag` does not load it."""
