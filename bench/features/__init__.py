"""Each feature as users call it, on shapes that nothing was tuned for, and beside what it should be compared with."""
