"""Serves requests over HTTP: the web server, and everything between a connection and a graph."""
