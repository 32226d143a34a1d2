"""What is stored of a run: the interface of a store, the entries, and writing and indexing them."""
