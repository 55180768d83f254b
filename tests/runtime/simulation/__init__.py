"""A seeded simulation of a client and its workers. The request tables are the real ones, and all else is in memory."""
