"""backend="shm": collectives through shared memory, for the CPU ranks of one machine."""
