"""The objects that users hold: Dag, Stream and Sequence."""
