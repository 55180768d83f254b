"""Users hold these objects: Dag, Stream and Sequence."""
