"""What every layer may use: element types, the thread count, and the lock that a fork waits for."""
