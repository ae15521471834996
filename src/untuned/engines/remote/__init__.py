"""Engines on a server: one client, and a small dialect for each kind of server."""
