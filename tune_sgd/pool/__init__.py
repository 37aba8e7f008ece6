"""The replica actors: placing, starting, calling and replacing them. Needs Ray core, not torch."""
