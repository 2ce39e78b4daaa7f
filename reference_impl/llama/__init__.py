"""A small Llama 3, for the graph passes to work on."""
