"""Table files and their cells, as people save and type them."""
