"""The recipe of the two small networks that read red cells, platelets and parasites."""
