"""Makes and checks pools."""
