"""Running a backbone quickly, on a CPU or a GPU."""
