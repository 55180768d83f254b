"""Everything that knows of Ray. It is imported only inside functions, so that `import aiodag` does not load it."""
