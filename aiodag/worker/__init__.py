"""A worker is the part of aiodag that runs beside an actor's object."""
