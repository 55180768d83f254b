"""Takes existing Ray code as it is. Ray is imported only inside functions, so that `import aiodag` does not load it."""
